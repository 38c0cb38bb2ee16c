// One cluster: its state, with what can be done to it, and the sections below that.
import { h, live } from "./dom.js";
import { kubeconfigsSection } from "./kubeconfigs.js";
import { nodesSection } from "./nodes.js";
import { doomedLocal, doomedStored, volumeColumns, volumeProblems } from "./volumes.js";
import { badge, button, bytes, code, confirm, empty, facts, forgetFailures, link, problem, section, stateOf, table, when } from "./widgets.js";
import { workloadSections } from "./workloads.js";

export function clusterPage(signal, state, name) {
  const mark = live((now) => now && badge(now));
  const missing = () => empty(state.seen.has(name) ? "It was deleted." : `You have no cluster ${name}.`, " Go to ", link("your clusters"), ".");
  const summary = live((cluster) => (cluster ? describe(state, cluster) : missing()));
  const rest = h("div.live", { hidden: true }, [kubeconfigsSection, workloadSections, nodesSection, volumesSection].map((part) => part(signal, state, name)));
  let before;
  state.follow(signal, () => {
    const cluster = state.clusters.get(name), now = cluster && stateOf(cluster);
    if (now !== before) forgetFailures();
    mark.update(before = now);
    summary.update(cluster);
    rest.hidden = !cluster || now === "Deleting";
  });
  return [h("div.row", h("h1", name), h("span", { role: "status" }, mark)), h("section", summary), rest];
}

function volumesSection(signal, state, name) {
  const remove = (volume) => async () => {
    if (!await confirm(`Delete ${volume.name}?`, `It has the data of ${volume.claim ?? "an earlier claim"}. This cannot be undone.`, "Delete the volume")) return;
    await state.about(name).procedure("deleteVolume", { cluster: name, name: volume.name });
  };
  const list = live((volumes) => [
    table(volumes, { ...volumeColumns, "": (volume) => volume.kept && button("Delete volume", remove(volume), { style: "danger", about: volume.name }) },
      "There is no volume. A PersistentVolumeClaim gets one, which outlives the cluster's nodes."),
    volumeProblems(volumes),
  ]);
  state.follow(signal, () => list.update(state.clusters.get(name)?.volumes ?? []));
  return section("Volumes", list);
}

function describe(state, cluster) {
  const { name } = cluster, now = stateOf(cluster), { procedure } = state.about(name);
  // A button outlasts the drawing that made it, so the volumes are looked up when it is pressed.
  const stop = async () => {
    const volumes = doomedLocal(state.clusters.get(name));
    if (volumes && !await confirm(`Stop ${name}?`, "Its objects and its other volumes are kept, and its rented nodes are released.", "Stop and destroy them", volumes)) return;
    await procedure("controlPlaneDown", { name, deleteVolumes: Boolean(volumes) });
  };
  const remove = async () => {
    const latest = state.clusters.get(name);
    if (!await confirm(`Delete ${name}?`, "Its data, volumes, nodes and kubeconfigs go with it. This cannot be undone.", "Delete it", [doomedLocal(latest), doomedStored(latest)])) return;
    await procedure("deleteCluster", { name });
    location.hash = "#/";
  };
  return [
    now === "Failed" && problem(`It does not run: ${cluster.message}. Press Start to try again, or tell the operator.`),
    cluster.teardownBlocked && problem(`Its deletion is held up: ${cluster.message}. Tell the operator if this lasts.`),
    cluster.nodesWarning && problem(cluster.nodesWarning),
    facts({
      Now: { Starting: cluster.message, Sleeping: "It is idle. The next request wakes it.", Stopped: "Its objects are kept. Press Start to use it." }[now],
      Server: cluster.server && code(cluster.server),
      Kubernetes: cluster.version,
      Stored: cluster.storedBytes && bytes(cluster.storedBytes),
      "Rented volumes": cluster.rentedVolumes && [cluster.rentedVolumes.join(", "),
        h("small", "These are local, and end with their nodes. ", code(`berth volume move ${name} NAMESPACE/CLAIM`), " makes one outlive them.")],
      Created: when(cluster.createdAt),
      "Will be deleted": when(cluster.expiresAt),
    }),
    now !== "Deleting" && h("div.row",
      (!cluster.running || now === "Failed") && button("Start", () => procedure("controlPlaneUp", { name }), { style: "primary" }),
      cluster.running && button("Stop", stop),
      button("Delete", remove, { style: "danger" })),
  ];
}
