// Follows the account's clusters and nodes.
import { call, trouble } from "./app.js";

export const query = (method, input) => call("GET", "/api/clusters/" + method, input);
export const procedure = (method, input) => call("POST", "/api/clusters/" + method, input);

// watch returns the state. Its follow(signal, listener) calls the listener at each change, from the first snapshot on.
export function watch() {
  const changes = new EventTarget();
  const state = {
    follow(signal, listener) {
      changes.addEventListener("change", () => listener(), { signal });
      if (state.clusters) listener();
    },
    claimsOf: (cluster) => [...state.claims.values()].filter((claim) => claim.cluster === cluster),
  };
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

// stateOf has a plainer word than a cluster's phase.
export function stateOf({ phase, running, sleeping, reason }) {
  if (phase === "Draining") return "Deleting";
  if (!running) return reason === "Stopped" ? "Stopped" : "Stopping";
  return sleeping ? "Sleeping" : { Initializing: "Starting", Unavailable: "Failed" }[phase] ?? phase;
}
