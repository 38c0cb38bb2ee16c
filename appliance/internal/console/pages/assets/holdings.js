// The operator's lists of the guests that are sold, and of the contracts that are held.
import { h } from "./dom.js";
import { account, listing } from "./listing.js";
import { mebibytes } from "./overview.js";
import { badge, code, empty, facts, link, section, table, when } from "./widgets.js";

export const guestsPage = (signal) => listing(signal, "Guests", "api/bidders", (bidders, filtered) => [
  section("Running on this machine", filtered.table(bidders.flatMap(({ status }) => status.guests ?? []), {
    Guest: (guest) => [guest.role, h("small", account(guest.requester))],
    State: (guest) => badge(guest.state ?? "Pending"),
    CPUs: (guest) => guest.cpus,
    Memory: (guest) => mebibytes(guest.memoryMiB),
    Since: (guest) => when(guest.since),
    Until: (guest) => when(guest.expiresAt),
    "": (guest) => link("Log", "logs", "guest", guest.id),
  }, bidders.length > 0 ? ["No guest runs. Let an account rent here with ", code("berth market trust"), "."] : ["This machine sells no VMs. Run ", code("berth market up"), "."])),
  bidders.length > 0 && section("Requests that were declined", filtered.table(bidders.flatMap(({ status }) => status.declines ?? []).reverse(), {
    At: (decline) => when(decline.at),
    Requester: (decline) => account(decline.requester),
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
      For: spec.ownerDid ? account(spec.ownerDid) : code(`${metadata.namespace}/${spec.requester}`),
      Size: `${spec.cpus} vCPU, ${spec.memory} of memory, ${spec.disk} of disk`,
      Created: when(metadata.creationTimestamp),
      Receipt: deal.receipt && code(deal.receipt.uri),
    }),
    table(status.bids, { Bidder: (bid) => account(bid.bidder), Cost: (bid) => bid.cost ?? 0, Bid: (bid) => [badge(fate(bid)), h("small", bid.refused)] },
      "No bid has come. Check that a bidder runs, and that it and this account vouch for each other."));
}

export const contractsPage = (signal) => listing(signal, "Contracts", "api/contracts", (contracts, filtered) =>
  (contracts.length > 0 ? filtered.each(contracts, describeContract) : h("section", empty("Nothing is rented. Run ", code("berth vm rent"), ", or start a pod in a cluster."))));
