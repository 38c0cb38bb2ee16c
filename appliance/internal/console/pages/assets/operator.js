// The operator's console.
import { call, noPage, place, show } from "./app.js";
import { h } from "./dom.js";
import { clustersPage } from "./fleet.js";
import { contractsPage, guestsPage } from "./holdings.js";
import { logsPage } from "./logs.js";
import { overviewPage } from "./overview.js";
import { code, problem } from "./widgets.js";

const tabs = { "": "Overview", clusters: "Clusters", guests: "Guests", contracts: "Contracts", logs: "Logs" };
const pages = { "": overviewPage, clusters: clustersPage, guests: guestsPage, contracts: contractsPage, logs: logsPage };

let fault;

const closed = () => show(() => h("section.narrow",
  h("h1", "Get a link"),
  fault && problem(fault),
  h("p", "Run ", code("sudo berth console"), " on the host, or ", code("ssh berth@HOST console"), " for a machine that runs Berth's image."),
  h("p.soft", "The link that it prints works once, within five minutes.")));

async function route() {
  if (place()[0] === "link") {
    const secret = place()[1];
    history.replaceState(null, "", "#/");
    fault = await call("POST", "session", { secret }).then(() => "", (error) => (error.status === 401 ? "This link was used already, or has expired." : error.message));
  }
  const [first, ...rest] = place();
  show((signal) => (Object.hasOwn(pages, first) ? pages[first](signal, ...rest) : noPage()), tabs, first);
}

addEventListener("unauthorized", closed);
addEventListener("hashchange", route);
route();
