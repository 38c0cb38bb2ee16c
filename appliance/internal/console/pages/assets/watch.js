// Follows the account's clusters and nodes.
import { call, trouble } from "./app.js";

// watch returns the state. Its follow(signal, listener) calls the listener at each change, from the first snapshot on.
export function watch() {
  const changes = new EventTarget();
  const state = {
    follow(signal, listener) {
      changes.addEventListener("change", () => listener(), { signal });
      if (state.clusters) listener();
    },
    // known resolves after the first snapshot.
    known: new Promise((resolve) => changes.addEventListener("change", resolve, { once: true })),
    // seen has the UID that each name had last, also after its deletion.
    seen: new Map(),
    // about returns calls that fail if the cluster that was last shown has been deleted. Some would otherwise create one.
    about(name) {
      const send = (method, path, input) => call(method, path, input, { "Berth-Cluster": state.seen.get(name) ?? "unknown" });
      return { call: send, query: (method, input) => send("GET", "/api/clusters/" + method, input), procedure: (method, input) => send("POST", "/api/clusters/" + method, input) };
    },
    claimsOf: (cluster) => [...state.claims.values()].filter((claim) => claim.cluster === cluster),
  };
  changes.addEventListener("change", () => state.clusters?.forEach(({ name, uid }) => state.seen.set(name, uid)));
  const connect = () => {
    const source = new EventSource("/api/clusters/subscribeClusters");
    const next = { clusters: new Map(), claims: new Map() };
    const note = (map) => (event) => {
      const object = JSON.parse(event.data);
      if (object.deleted) map.delete(object.name);
      else map.set(object.name, object);
      if (!object.snapshot) changes.dispatchEvent(new Event("change"));
    };
    source.addEventListener("cluster", note(next.clusters));
    source.addEventListener("nodeClaim", note(next.claims));
    source.addEventListener("info", () => {
      Object.assign(state, next);
      trouble();
      changes.dispatchEvent(new Event("change"));
    });
    // An EventSource does not say why it failed. A stream that only reached its end is no trouble.
    source.addEventListener("error", async () => {
      const refused = source.readyState === EventSource.CLOSED;
      source.close();
      await call("GET", "/session").then(
        () => refused && trouble("This page is not being updated. If the console is open in many tabs, close some."),
        (error) => trouble(error.message));
      setTimeout(connect, 3000);
    });
  };
  connect();
  return state;
}
