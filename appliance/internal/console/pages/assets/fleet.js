// The operator's list of clusters and their volumes, with what can be done to each cluster.
import { call } from "./app.js";
import { h } from "./dom.js";
import { account, listing } from "./listing.js";
import { doomedLocal, doomedStored, volumeColumns, volumeProblems } from "./volumes.js";
import { badge, button, bytes, code, confirm, link, save, section, stateOf } from "./widgets.js";

const readiness = ({ status = {} }) => status.conditions?.find((condition) => condition.type === "Ready") ?? {};

export function stateOfObject(cluster) {
  const { metadata, spec, status = {} } = cluster, ready = readiness(cluster), current = ready.observedGeneration === metadata.generation;
  // A cluster that has just been started still has the phase that it had while it was stopped.
  const phase = metadata.deletionTimestamp ? "Draining" : !status.phase || status.phase === "Unavailable" && !current ? "Initializing" : status.phase;
  return stateOf({ phase, running: spec.running !== false, reason: current && ready.reason });
}

const named = ({ metadata, spec }) => [metadata.name, h("small", spec.account ? account(spec.account) : "the operator's")];

function actions(cluster, latest) {
  const { namespace, name, uid } = cluster.metadata, path = `api/namespaces/${namespace}/clusters/${name}`, now = stateOfObject(cluster);
  const stop = async () => {
    const consequence = "Its objects and volumes are kept. Its rented nodes are released, unless one has a local volume.";
    if (await confirm(`Stop ${name}?`, consequence, "Stop it", h("p", named(cluster)))) await call("POST", path + "/stop", { uid });
  };
  const remove = async () => {
    // A button outlasts the drawing that made it, so the volumes are looked up when it is pressed.
    const { status } = latest(uid), { names, count } = status.nodes?.rentedVolumes ?? {};
    const details = [h("p", named(cluster)), doomedLocal({ rentedVolumes: names, rentedVolumeCount: count }), doomedStored(status)];
    if (await confirm(`Delete ${name}?`, "Its data, volumes, nodes and kubeconfigs go with it. This cannot be undone.", "Delete it", details)) await call("DELETE", path, { uid });
  };
  const about = `${name} ${uid}`;
  return h("div.row",
    link("Logs", "logs", "cluster", namespace, name, "kube-apiserver"),
    now !== "Deleting" && [
      ["Stopped", "Failed"].includes(now) && button("Start", () => call("POST", path + "/start", { uid }), { about }),
      cluster.spec.running !== false && button("Stop", stop, { about }),
      button("Back up", async () => save(name + ".berth", await call("GET", path + "/backup")), { about }),
      button("Delete", remove, { style: "danger", about }),
    ]);
}

export function clustersPage(signal) {
  let all;
  const latest = (uid) => all.find(({ metadata }) => metadata.uid === uid);
  return listing(signal, "Clusters", "api/clusters", (clusters, filtered) => {
    all = clusters;
    const volumes = clusters.flatMap((cluster) => (cluster.status.volumes ?? []).map((volume) => ({ ...volume, cluster })));
    return [
      h("section", filtered.table(clusters, {
        Name: named,
        State: (cluster) => [badge(stateOfObject(cluster)), ["Starting", "Failed", "Deleting"].includes(stateOfObject(cluster)) && h("small", readiness(cluster).message)],
        Kubernetes: ({ status }) => status.version,
        Nodes: ({ status }) => status.nodes?.ready ?? 0,
        Stored: ({ status }) => bytes(status.storedBytes),
        "": (cluster) => actions(cluster, latest),
      }, "There is no cluster. Run ", code("berth cluster create NAME"), ", or give tenants a gateway.")),
      volumes.length > 0 && section("Volumes", filtered.table(volumes, { Cluster: (volume) => named(volume.cluster), ...volumeColumns }), volumeProblems(volumes)),
    ];
  });
}
