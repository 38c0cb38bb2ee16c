// The list of an account's clusters, and the form for a new one.
import { call } from "./app.js";
import { h, live } from "./dom.js";
import { volumeBytes } from "./volumes.js";
import { badge, bytes, choice, field, form, link, problem, section, stateOf, table, when } from "./widgets.js";

export const namePattern = { pattern: "[a-z0-9]([\\-a-z0-9]{0,61}[a-z0-9])?", title: "Lowercase letters, digits and dashes, with a letter or digit at each end" };

export function clustersPage(signal, session, state) {
  const list = live(() => {
    const clusters = [...state.clusters.values()].sort((a, b) => a.name.localeCompare(b.name));
    const stored = clusters.reduce((sum, cluster) => sum + (cluster.storedBytes ?? 0), 0);
    return [
      table(clusters, {
        Name: (cluster) => link(cluster.name, "clusters", cluster.name),
        State: (cluster) => badge(stateOf(cluster)),
        Kubernetes: (cluster) => cluster.version,
        Nodes: (cluster) => cluster.readyNodes ?? 0,
        Created: (cluster) => when(cluster.createdAt),
      }, "You have no cluster yet. Create one below."),
      clusters.length > 0 && h("small", `${clusters.length}`, session.maxClusters >= 0 && ` of ${session.maxClusters}`, " clusters, ",
        bytes(stored), session.maxStoredBytes >= 0 && [" of ", bytes(session.maxStoredBytes)], " stored, ",
        bytes(volumeBytes(clusters.flatMap((cluster) => cluster.volumes ?? []))), session.maxVolumeBytes >= 0 && [" of ", bytes(session.maxVolumeBytes)], " in volumes"),
    ];
  });
  state.follow(signal, list.update);
  const create = async ({ name, ttlSeconds }) => {
    if (state.clusters?.has(name)) throw new Error(`You have a cluster ${name} already. Choose another name.`);
    state.seen.delete(name);
    await call("POST", "/api/clusters/createCluster", { name, ttlSeconds: +ttlSeconds });
    location.hash = "#/clusters/" + name;
  };
  return [
    h("h1", "Clusters"),
    session.revoked && problem("This identity was revoked. It can only stop and delete its clusters."),
    session.suspended && problem("The gateway is suspended: it makes no new cluster and rents no new node. Ask its operator when it resumes."),
    h("section", list),
    !session.revoked && section("New cluster", form("Create", create,
      field("Name", { name: "name", required: true, placeholder: "demo", ...namePattern }, "Lowercase letters, digits and dashes"),
      choice("Delete it", "ttlSeconds", [["Only when I say so", 0], ["After an hour", 3600], ["After a day", 86400], ["After a week", 604800]]))),
  ];
}
