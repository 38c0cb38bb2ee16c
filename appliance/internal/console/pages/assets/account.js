// What belongs to an account: its bidders, tokens and SSH keys, and the way out.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { signIn } from "./signin.js";
import { area, button, choice, code, confirm, facts, field, form, section, table, when } from "./widgets.js";

// collection draws a route's items. Its load() draws them again, and so does change(method, input), after it has called the route.
function collection(signal, path, draw) {
  const list = live(draw);
  list.load = async () => list.update((await call("GET", path)).items);
  list.change = (method, input) => call(method, path, input).then(list.load);
  poll(signal, 10, list.load);
  return list;
}

function bidders(signal) {
  const list = collection(signal, "/api/bidders", (items) => table(items, {
    Bidder: (bidder) => code(bidder.did),
    Vouched: (bidder) => (bidder.vouched ? "Yes" : "No"),
    "": ({ did, vouched }) => button(vouched ? "Withdraw" : "Vouch", () => list.change("POST", { did, vouched: !vouched }), { about: did }),
  }, "This gateway suggests no bidder. Ask its operator for one, or vouch for one from another app."));
  return section("Bidders", h("p.soft", "Your VMs run on machines of those you vouch for, who can read what runs there. A vouch is a public record of your account."), list);
}

function tokens(signal) {
  const revoke = async ({ id, name }) => {
    if (await confirm(`Revoke ${name ?? id}?`, "It and the kubeconfigs of its clusters stop working. The clusters stay.", "Revoke it")) await list.change("DELETE", { id });
  };
  // A secret shows only for as long as its token is listed.
  let fresh;
  const secret = ({ id, token }) => h("div.stack", { role: "status" },
    h("p", "Set ", code("BERTH_TOKEN"), " to this, for token ", code(id), ". It is shown only now."), h("pre", token),
    h("div.row", button("Copy", () => navigator.clipboard.writeText(token), { about: "token " + id })));
  const list = collection(signal, "/api/tokens", (items) => [table(items, {
    Name: (token) => token.name,
    ID: (token) => code(token.id),
    Clusters: (token) => `At most ${token.maxClusters}`,
    Expires: (token) => when(token.expiresAt),
    "": (token) => button("Revoke", () => revoke(token), { about: "token " + token.id }),
  }, "You have no token. Create one for each CI system."), items.some(({ id }) => id === fresh?.id) && secret(fresh)]);
  const create = async ({ label, ttlSeconds, maxClusters }, fields) => {
    fresh = await call("POST", "/api/tokens", { name: label, ttlSeconds: +ttlSeconds, maxClusters: +maxClusters });
    fields.reset();
    await list.load();
  };
  return section("Tokens for CI", h("p.soft", "A token manages only the clusters that it creates."), list,
    form("Create token", create,
      field("Name", { name: "label", maxlength: 64, placeholder: "ci" }),
      choice("Valid for", "ttlSeconds", [["30 days", 2592000], ["1 day", 86400], ["1 year", 31536000]]),
      field("Clusters at a time", { name: "maxClusters", type: "number", min: 1, max: 1000, value: 2, required: true })));
}

function sshKeys(signal, session) {
  const [, host, port] = session.ssh.match(/^ssh:\/\/(.*):(\d+)$/);
  const list = collection(signal, "/api/ssh-keys", (items) => table(items, {
    Key: (key) => code(key.fingerprint),
    "": (key) => button("Remove", () => list.change("DELETE", { id: key.id }), { about: key.fingerprint }),
  }, "You have no key. Add one below."));
  return section("SSH to a fresh VM", h("p.soft", "With one of these keys, ", code(`ssh -p ${port} ${session.handle}@${host}`), " rents a VM for as long as you stay."), list,
    form("Add key", (input, fields) => list.change("POST", input).then(() => fields.reset()),
      area("Public keys", { name: "key", required: true, placeholder: "ssh-ed25519 AAAA…" }, "", "The contents of ~/.ssh/id_ed25519.pub, or one key on each line. Each becomes a public record of your account.")));
}

export function accountPage(signal, session) {
  const signOut = async () => {
    if (!await confirm("Sign out?", "Every kubeconfig of yours is revoked, and every browser and command line is signed out. Your clusters keep running.", "Sign out everywhere")) return;
    await call("DELETE", "/session");
    location.assign("/");
  };
  return [
    h("h1", "Account"),
    h("section",
      facts({ Handle: session.handle, DID: code(session.did), Terminal: code(`berth login ${session.handle} --gateway ${location.origin}`) }),
      h("div.row", button("Sign in again", () => signIn(session)), button("Sign out", signOut)),
      h("small", "Signing in again renews the grant with which the gateway rents your nodes, and keeps your kubeconfigs.")),
    !session.revoked && [bidders(signal), tokens(signal), session.ssh && sshKeys(signal, session)],
  ];
}
