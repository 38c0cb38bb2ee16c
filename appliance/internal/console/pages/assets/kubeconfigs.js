// A cluster's kubeconfigs.
import { poll } from "./app.js";
import { h, live } from "./dom.js";
import { badge, button, choice, code, form, save, section, table, when } from "./widgets.js";

const validity = (one) => (one.revoked ? "Revoked" : new Date(one.notAfter) < new Date() ? "Expired" : "Valid");

export function kubeconfigsSection(signal, state, name) {
  const { query, procedure } = state.about(name);
  const list = live((all) => table(all, {
    Serial: (one) => [code(one.serial), one.user && h("small", `${one.user}, ${one.role}`)],
    State: (one) => badge(validity(one)),
    Created: (one) => when(one.createdAt),
    Expires: (one) => (one.noExpiry ? "When revoked" : when(one.notAfter)),
    "": (one) => validity(one) === "Valid" && button("Revoke", () => procedure("revokeKubeconfig", { name, serial: one.serial }).then(load), { about: one.serial }),
  }, "None was issued yet."));
  const load = async () => state.clusters?.has(name) && list.update((await query("listKubeconfigs", { name })).kubeconfigs.reverse());
  const download = async ({ ttlSeconds }) => {
    save(name + ".kubeconfig", (await procedure("getKubeconfig", { name, ttlSeconds: +ttlSeconds })).kubeconfig);
    await load();
  };
  state.known.then(() => poll(signal, 3, load));
  return section("Kubeconfigs",
    h("p.soft", "Download one, then run ", code(`kubectl --kubeconfig ${name}.kubeconfig get namespaces`), "."),
    form("Download", download, choice("Valid for", "ttlSeconds", [["8 hours", 28800], ["1 hour", 3600], ["24 hours", 86400], ["Until it is revoked", 0]])),
    list);
}
