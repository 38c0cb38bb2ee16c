// Signing in, and letting a command line in.
import { call } from "./app.js";
import { fill, h } from "./dom.js";
import { button, code, field, form, link, problem } from "./widgets.js";

const faults = new Map(Object.entries({
  expired: "The sign-in took too long, or began in another browser. Try again.",
  declined: "You declined at your account's server. The gateway needs your consent to rent nodes in your name: try again.",
  full: "This gateway has all the accounts that it takes. Ask its operator for room.",
  revoked: "This identity was revoked, and cannot sign in here again. Use another account.",
  "not-admitted": "This gateway has not admitted your account. Ask its operator to vouch for you, then sign in again.",
  failed: "Your account's server and this gateway could not finish the sign-in. Try again in a minute.",
}));

export async function signIn({ handle }) {
  const { url } = await call("POST", "/oauth/start", { handle });
  sessionStorage.setItem("return", location.hash);
  location.assign(url);
}

export function signInPage(handle) {
  const fault = new URLSearchParams(location.search).get("error");
  return h("section.narrow",
    h("h1", "Sign in"),
    h("p.soft", "Get a Kubernetes cluster of your own with your AT Protocol account, such as one on Bluesky."),
    faults.has(fault) && problem(faults.get(fault)),
    form("Continue", signIn, field("Handle", { name: "handle", value: handle, placeholder: "ann.bsky.social", required: true, autofocus: true, autocomplete: "username" },
      "Your account's own server asks for the password.")));
}

export function loginPage(session, handle) {
  const page = h("section.narrow");
  const confirm = async (input) => {
    await call("POST", "/api/logins", input);
    fill(page, h("h1", "Your command line is signed in"), h("p", "Close this page, or look at ", link("your clusters"), "."));
  };
  const other = ![session.handle, session.did].includes(handle);
  fill(page,
    h("h1", "Sign in a command line"),
    h("p.soft", "Type the code that ", code("berth login"), " shows. It gets all your clusters, so never type a code that someone sent you."),
    other && [h("p", `This browser is signed in as ${session.handle}, and the command asks for ${handle}.`), h("div.row", button("Switch account", () => signIn({ handle })))],
    form("Confirm", confirm, field("Code", { name: "code", placeholder: "ABCD-EFGH", required: true, autofocus: true, autocapitalize: "characters" })));
  return page;
}
