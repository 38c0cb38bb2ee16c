// One cluster: its state, its kubeconfigs, its nodes, its volumes and the form for a Job.
import { trouble } from "./app.js";
import { h, live } from "./dom.js";
import { jobForm } from "./job.js";
import { nodesSection } from "./nodes.js";
import { volumeColumns, volumeProblems } from "./volumes.js";
import { procedure, query, stateOf } from "./watch.js";
import { badge, button, bytes, choice, code, confirm, empty, facts, form, link, problem, section, table, when } from "./widgets.js";

export function clusterPage(signal, state, name) {
  const mark = live((cluster) => cluster && badge(stateOf(cluster)));
  const summary = live((cluster) => (cluster ? describe(state, cluster) : empty(`You have no cluster ${name}. Go to `, link("your clusters"), ".")));
  const rest = h("div.live", { hidden: true }, kubeconfigs(signal, state, name), nodesSection(signal, state, name), volumesSection(signal, state, name), section("Run a Job", jobForm(name)));
  state.follow(signal, () => {
    const cluster = state.clusters.get(name);
    mark.update(cluster);
    summary.update(cluster);
    rest.hidden = !cluster || cluster.phase === "Draining";
  });
  return [h("div.row", h("h1", name), h("span", { role: "status" }, mark)), h("section", summary), rest];
}

// doomedLocal names the local volumes, which go with a cluster's rented nodes.
function doomedLocal({ rentedVolumes = [], rentedVolumeCount = 0 }) {
  const more = rentedVolumeCount - rentedVolumes.length;
  return rentedVolumeCount > 0 && [
    h("p", "The only copy of these local volumes is destroyed:"),
    h("ul", rentedVolumes.map((volume) => h("li", volume)), more > 0 && h("li", `${more} more`)),
  ];
}

const doomedStored = ({ volumes = [] }) => volumes.length > 0 && [
  h("p", "All of these volumes are destroyed, even if their reclaim policy is Retain:"),
  h("ul", volumes.map((volume) => h("li", volume.claim ?? volume.name))),
];

function volumesSection(signal, state, name) {
  const remove = (volume) => async () => {
    if (!await confirm(`Delete ${volume.name}?`, `It has the data of ${volume.claim ?? "an earlier claim"}. This cannot be undone.`, "Delete the volume")) return;
    await procedure("deleteVolume", { cluster: name, name: volume.name });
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
  const { name } = cluster, now = stateOf(cluster);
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
    now === "Failed" && problem(`It did not start: ${cluster.message}. Press Start to try again, or tell the operator.`),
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
      "Deleted at": when(cluster.expiresAt),
    }),
    now !== "Deleting" && h("div.row",
      (!cluster.running || now === "Failed") && button("Start", () => procedure("controlPlaneUp", { name }), { style: "primary" }),
      cluster.running && button("Stop", stop),
      button("Delete", remove, { style: "danger" })),
  ];
}

function save(fileName, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function kubeconfigs(signal, state, name) {
  const validity = (one) => (one.revoked ? "Revoked" : new Date(one.notAfter) < new Date() ? "Expired" : "Valid");
  const list = live((all) => table(all, {
    Serial: (one) => code(one.serial),
    State: (one) => badge(validity(one)),
    Created: (one) => when(one.createdAt),
    Expires: (one) => (one.noExpiry ? "When revoked" : when(one.notAfter)),
    "": (one) => validity(one) === "Valid" && button("Revoke", () => procedure("revokeKubeconfig", { name, serial: one.serial }).then(load), { about: one.serial }),
  }, "None was issued yet."));
  const load = async () => list.update((await query("listKubeconfigs", { name })).kubeconfigs.reverse());
  const download = async ({ ttlSeconds }) => {
    save(name + ".kubeconfig", (await procedure("getKubeconfig", { name, ttlSeconds: +ttlSeconds })).kubeconfig);
    await load();
  };
  let loaded;
  state.follow(signal, () => (loaded ??= state.clusters.has(name) ? load().catch((error) => trouble(error.message)) : null));
  return section("Kubeconfigs",
    h("p.soft", "Download one, then run ", code(`kubectl --kubeconfig ${name}.kubeconfig get namespaces`), "."),
    form("Download", download, choice("Valid for", "ttlSeconds", [["8 hours", 28800], ["1 hour", 3600], ["24 hours", 86400], ["Until it is revoked", 0]])),
    list);
}
