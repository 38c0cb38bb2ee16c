// One cluster: its state, its kubeconfigs, its nodes and the form for a Job.
import { trouble } from "./app.js";
import { h, live } from "./dom.js";
import { jobForm } from "./job.js";
import { nodesSection } from "./nodes.js";
import { procedure, query, stateOf } from "./watch.js";
import { badge, button, bytes, choice, code, confirm, empty, facts, form, link, problem, section, table, when } from "./widgets.js";

export function clusterPage(signal, state, name) {
  const mark = live((cluster) => cluster && badge(stateOf(cluster)));
  const summary = live((cluster) => (cluster ? describe(state, cluster) : empty(`You have no cluster ${name}. Go to `, link("your clusters"), ".")));
  const rest = h("div.live", { hidden: true }, kubeconfigs(signal, state, name), nodesSection(signal, state, name), section("Run a Job", jobForm(name)));
  state.follow(signal, () => {
    const cluster = state.clusters.get(name);
    mark.update(cluster);
    summary.update(cluster);
    rest.hidden = !cluster || cluster.phase === "Draining";
  });
  return [h("div.row", h("h1", name), h("span", { role: "status" }, mark)), h("section", summary), rest];
}

// doomedVolumes names the volumes that go with a cluster's rented nodes.
function doomedVolumes({ rentedVolumes = [], rentedVolumeCount = 0 }) {
  const more = rentedVolumeCount - rentedVolumes.length;
  return rentedVolumeCount > 0 && [
    h("p", "The only copy of these volumes is destroyed:"),
    h("ul", rentedVolumes.map((volume) => h("li", volume)), more > 0 && h("li", `${more} more`)),
  ];
}

function describe(state, cluster) {
  const { name } = cluster, now = stateOf(cluster);
  // A button outlasts the drawing that made it, so the volumes are looked up when it is pressed.
  const stop = async () => {
    const volumes = doomedVolumes(state.clusters.get(name));
    if (volumes && !await confirm(`Stop ${name}?`, "Its objects are kept, and its rented nodes are released.", "Stop and destroy them", volumes)) return;
    await procedure("controlPlaneDown", { name, deleteVolumes: Boolean(volumes) });
  };
  const remove = async () => {
    if (!await confirm(`Delete ${name}?`, "Its data, nodes and kubeconfigs go with it. This cannot be undone.", "Delete it", doomedVolumes(state.clusters.get(name)))) return;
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
      "Rented volumes": cluster.rentedVolumes?.join(", "),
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
