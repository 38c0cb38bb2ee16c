// The tenants' console.
import { accountPage } from "./account.js";
import { call, noPage, place, poll, show } from "./app.js";
import { clusterPage } from "./cluster.js";
import { clustersPage } from "./clusters.js";
import { h } from "./dom.js";
import { jobPage } from "./job.js";
import { loginPage, signIn, signInPage } from "./signin.js";
import { watch } from "./watch.js";
import { button, confirm, problem } from "./widgets.js";

let session, state;

function route() {
  const [first, name, part, ...job] = place();
  if (!session) return show(() => signInPage(first === "login" ? name : ""));
  const pages = {
    "": (signal) => clustersPage(signal, session, state),
    clusters: (signal) => (part === "jobs" && job.length === 2 ? jobPage(signal, state, name, ...job) : clusterPage(signal, state, name)),
    account: (signal) => accountPage(signal, session),
    login: () => loginPage(session, name),
  };
  show(Object.hasOwn(pages, first) ? pages[first] : noPage, { "": "Clusters", account: "Account" }, first === "clusters" ? "" : first);
}

async function followSession() {
  const now = await call("GET", "/session");
  if (JSON.stringify(now) === JSON.stringify(session)) return;
  session = now;
  route();
}

async function offerSignIn() {
  if (await confirm("Sign in again?", "Your account's server has ended this gateway's grant. Your clusters and kubeconfigs are kept.", "Sign in again")) await signIn(session);
}

try {
  session = await call("GET", "/session");
  state = watch();
  // A sign-in leaves this origin, and comes back to the first page.
  history.replaceState(null, "", "/" + (location.hash || sessionStorage.getItem("return") || ""));
  sessionStorage.removeItem("return");
  addEventListener("unauthorized", () => location.reload());
  addEventListener("grantended", offerSignIn);
  poll(new AbortController().signal, 10, followSession);
} catch (error) {
  if (error.status !== 401) {
    show(() => h("section.narrow", h("h1", "The gateway is not ready"), problem(error.message), h("div.row", button("Try again", () => location.reload()))));
    throw error;
  }
}
addEventListener("hashchange", route);
route();
