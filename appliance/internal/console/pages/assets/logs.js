// The ends of the daemon's log, of a cluster member's and of a guest's.
import { call, poll } from "./app.js";
import { h } from "./dom.js";
import { link, logView } from "./widgets.js";

const members = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "audit"];

function sourceOf(kind, ...parts) {
  const [first, name, member] = parts.map(encodeURIComponent);
  if (kind === "guest") return { title: "Log of guest " + first, path: `api/guests/${first}/log` };
  if (kind !== "cluster") return { title: "Log of the daemon", path: "api/log", more: ["See ", link("Clusters", "clusters"), " and ", link("Guests", "guests"), " for theirs."] };
  return {
    title: "Logs of " + name,
    path: `api/namespaces/${first}/clusters/${name}/logs/${member}`,
    more: members.map((other) => (other === member ? h("strong", other) : link(other, "logs", kind, parts[0], parts[1], other))),
  };
}

export function logsPage(signal, ...place) {
  const { title, path, more } = sourceOf(...place), view = logView(title);
  poll(signal, 2, async () => view.show(await call("GET", path, { tail: 500 }).catch((error) => {
    if (error.status !== 404) throw error;
    return error.message;
  }) || "It is empty so far."));
  return [h("h1", title), h("section", more && h(place[0] === "cluster" ? "p.row" : "p.soft", more), view)];
}
