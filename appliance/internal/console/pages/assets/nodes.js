// A cluster's nodes, each with the steps until it is ready.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { badge, button, code, empty, link, problem, section, when } from "./widgets.js";

// A step has a wording for before it is done and one for after, so that a step under way never reads as done.
const joining = { joinedAt: ["Join", "Joined"], readyAt: ["Get ready", "Ready"] };
const renting = {
  requestedAt: ["Post the request", "Request posted"],
  acceptedAt: ["Find a bid", "Bid accepted"],
  receiptAt: ["Get the receipt", "Receipt signed"],
  bootedAt: ["Boot the VM", "VM booted"],
  ...joining,
};

function describe(claim) {
  const steps = claim.ownMachine ? joining : renting;
  const ended = ["Failed", "Lost", "Released"].includes(claim.phase);
  const times = Object.keys(steps).map((step) => claim[step]);
  const reached = times.findLastIndex(Boolean);
  return h("div.stack",
    h("div.row", h("h3", claim.nodeName), badge(claim.phase), claim.ownMachine && h("small", "not rented"), claim.bidder && h("small", "from ", code(claim.bidder))),
    h("ol.steps", Object.values(steps).map(([before, after], i) =>
      h(i <= reached ? "li.done" : "li", { "aria-current": i === reached + 1 && !ended && "step" },
        i <= reached ? after : before, h("small", when(times[i], { timeStyle: "medium" }))))),
    !claim.ready && claim.message && h("small", claim.message));
}

export function nodesSection(signal, state, name) {
  const list = live(() => {
    const cluster = state.clusters.get(name), claims = state.claimsOf(name);
    const floor = (minNodes) => () => state.about(name).procedure("createCluster", { name, minNodes });
    return cluster && [
      claims.map(describe),
      claims.length === 0 && empty("There is no node. One is rented with your account when a pod needs it, and given back when it is idle."),
      cluster.nodesMessage && !claims.some((claim) => cluster.nodesMessage.includes(claim.nodeName)) && h("p.soft", "Pods are waiting: ", cluster.nodesMessage),
      cluster.running && h("div.row", cluster.minNodes ? button("Let idle nodes go", floor(0)) : button("Keep one node", floor(1))),
    ];
  });
  state.follow(signal, list.update);
  const hint = live(({ items }) => items.length > 0 && !items.some((bidder) => bidder.vouched) &&
    problem(["You vouch for none of this gateway's bidders, so their bids may be turned down. Choose one under ", link("Account", "account"), "."]));
  poll(signal, 10, async () => hint.update(await call("GET", "/api/bidders")));
  return section("Nodes", hint, list);
}
