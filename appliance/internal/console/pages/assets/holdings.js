// The operator's lists: clusters and their volumes, the guests that are sold, and the contracts that are held.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { mebibytes } from "./overview.js";
import { volumeColumns, volumeProblems } from "./volumes.js";
import { badge, bytes, code, empty, facts, field, link, section, table, when } from "./widgets.js";

const most = 200;

// listing draws a route's objects, newest first. A filter narrows them to those with some text in them.
function listing(signal, title, path, draw) {
  let items;
  const filter = field("Filter", { type: "search", oninput: () => items && list.update() });
  const list = live(() => {
    const text = filter.control.value.trim().toLowerCase();
    const found = items.filter((item) => JSON.stringify(item).toLowerCase().includes(text));
    filter.hidden = items.length < 10 && !text;
    if (text && found.length === 0) return empty("Nothing has this text. Shorten it.");
    return [draw(found.slice(0, most)), found.length > most && empty(`These are the newest ${most} of ${found.length}. Filter to see others.`)];
  });
  filter.hidden = true;
  poll(signal, 3, async () => {
    const order = ({ metadata }) => metadata.creationTimestamp + metadata.uid;
    items = (await call("GET", path)).items.map((item) => ({ status: {}, ...item })).sort((a, b) => order(b).localeCompare(order(a)));
    list.update();
  });
  return [h("h1", title), filter, list];
}

function volumesSection(clusters) {
  const volumes = clusters.flatMap(({ metadata, spec, status }) => (status.volumes ?? []).map((volume) => ({ ...volume, cluster: metadata.name, account: spec.account })));
  const columns = { Cluster: (volume) => [volume.cluster, h("small", volume.account ?? "the operator's")], ...volumeColumns };
  return volumes.length > 0 && section("Volumes", table(volumes, columns), volumeProblems(volumes));
}

export const clustersPage = (signal) => listing(signal, "Clusters", "api/clusters", (clusters) => [h("section", table(clusters, {
  Name: ({ metadata, spec }) => [metadata.name, h("small", spec.account ?? "the operator's")],
  Phase: ({ status }) => {
    const ready = status.conditions?.find((condition) => condition.type === "Ready");
    return ready?.reason === "Stopped" ? badge("Stopped") : [badge(status.phase ?? "Initializing"), status.phase !== "Ready" && h("small", ready?.message)];
  },
  Kubernetes: ({ status }) => status.version,
  Nodes: ({ status }) => status.nodes?.ready ?? 0,
  Stored: ({ status }) => bytes(status.storedBytes),
  "": ({ metadata }) => link("Logs", "logs", "cluster", metadata.namespace, metadata.name, "kube-apiserver"),
}, "There is no cluster. Run ", code("berth cluster create NAME"), ", or give tenants a gateway.")), volumesSection(clusters)]);

export const guestsPage = (signal) => listing(signal, "Guests", "api/bidders", (bidders) => [
  section("Running on this machine", table(bidders.flatMap(({ status }) => status.guests ?? []), {
    Guest: (guest) => [guest.role, h("small", guest.requester)],
    State: (guest) => badge(guest.state ?? "Pending"),
    CPUs: (guest) => guest.cpus,
    Memory: (guest) => mebibytes(guest.memoryMiB),
    Since: (guest) => when(guest.since),
    Until: (guest) => when(guest.expiresAt),
    "": (guest) => link("Log", "logs", "guest", guest.id),
  }, bidders.length > 0 ? ["No guest runs. Let an account rent here with ", code("berth market trust"), "."] : ["This machine sells no VMs. Run ", code("berth market up"), "."])),
  bidders.length > 0 && section("Requests that were declined", table(bidders.flatMap(({ status }) => status.declines ?? []).reverse(), {
    At: (decline) => when(decline.at),
    Requester: (decline) => code(decline.requester),
    Reason: (decline) => decline.reason,
  }, "None was declined since the bidder started.")),
]);

function describeContract({ metadata, spec, status }) {
  const deal = status.contract ?? {};
  const fate = (bid) => (bid.refused ? "Refused" : bid.bidder === deal.winner ? "Chosen" : "Offered");
  return h("section",
    h("div.row", h("h2", metadata.name), badge(status.phase ?? "Pending")),
    facts({
      Now: status.message,
      For: code(spec.ownerDid ?? `${metadata.namespace}/${spec.requester}`),
      Size: `${spec.cpus} vCPU, ${spec.memory} of memory, ${spec.disk} of disk`,
      Created: when(metadata.creationTimestamp),
      Receipt: deal.receipt && code(deal.receipt.uri),
    }),
    table(status.bids, { Bidder: (bid) => code(bid.bidder), Cost: (bid) => bid.cost ?? 0, Bid: (bid) => [badge(fate(bid)), h("small", bid.refused)] },
      "No bid has come. Check that a bidder runs, and that it and this account vouch for each other."));
}

export const contractsPage = (signal) => listing(signal, "Contracts", "api/contracts", (contracts) =>
  (contracts.length > 0 ? contracts.map(describeContract) : h("section", empty("Nothing is rented. Run ", code("berth vm rent"), ", or start a pod in a cluster."))));
