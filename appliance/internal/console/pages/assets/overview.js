// The machine at a glance: alerts, load, capacity and health.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { badge, button, bytes, code, empty, facts, link, problem, section, table, when } from "./widgets.js";

const span = 600;

function plot(title, samples, key, amount) {
  const last = samples.at(-1), { used, total } = last[key];
  const points = samples.map((sample) => [span - (new Date(last.at) - new Date(sample.at)) / 1000, (100 - 100 * sample[key].used / sample[key].total).toFixed(1)]);
  return h("figure",
    h("figcaption", h("strong", title), h("span", amount(used), " of ", amount(total), key === "cpu" && " cores")),
    h("svg", { viewBox: `0 0 ${span} 100`, preserveAspectRatio: "none", role: "img", "aria-label": `${title} in the last ten minutes` },
      [25, 50, 75].map((y) => h("line", { x2: span, y1: y, y2: y })),
      h("polygon", { points: [[points[0][0], 100], ...points, [span, 100]].join(" ") }),
      h("polyline", { points: points.join(" ") })));
}

const gauge = (used, total, amount = String) => [h("span", amount(used), " of ", amount(total)), h("meter", { value: used, max: total })];
export const mebibytes = (size) => bytes(size * 2 ** 20);

function capacity(bidders, gateways) {
  const quotas = gateways.flatMap(({ metadata, status }) => (status?.usage ?? []).map((quota) => ({ ...quota, gateway: metadata.name })));
  const sold = (status, key) => status.capacity[key] - status.free[key];
  return [
    table(bidders, {
      Bidder: ({ metadata, status }) => [metadata.name, h("small", status?.message)],
      State: ({ status }) => badge(status?.phase ?? "Pending"),
      "CPUs sold": ({ status }) => status?.free && gauge(sold(status, "cpus"), status.capacity.cpus),
      "Memory sold": ({ status }) => status?.free && gauge(sold(status, "memoryMiB"), status.capacity.memoryMiB, mebibytes),
    }, "This machine sells no VMs. Run ", code("berth market up"), ", or configure ", code("market.bidder"), "."),
    quotas.length > 0 && table(quotas, {
      Quota: ({ name }) => name.replace(/[A-Z]/g, (letter) => " " + letter.toLowerCase()),
      Gateway: ({ gateway }) => gateway,
      Used: ({ name, used, limit }) => (limit < 0 ? `${used}, with no limit` : gauge(used, limit, name.includes("Bytes") ? bytes : String)),
    }),
  ];
}

export function overviewPage(signal) {
  const load = live((samples) => (samples.length === 0 ? empty("The first sample is on its way.") : h("div.plots",
    plot("CPU", samples, "cpu", (cores) => String(+cores.toFixed(1))), plot("Memory", samples, "memory", bytes), plot("Disk", samples, "disk", bytes))));
  const alerts = live(({ alerts = [], checks }) => {
    const all = [...checks.filter((check) => !check.ok).map((check) => `${check.name}: ${check.detail}`), ...alerts];
    return all.length === 0 ? empty("Nothing needs your attention.") : [all.map(problem), h("p.soft", "The ", link("logs", "logs"), " may say more.")];
  });
  const health = live((status) => [
    facts({
      Version: status.version,
      Started: when(status.startedAt),
      Clusters: link(Object.entries(status.clusters).map(([phase, count]) => `${count} ${phase}`).join(", ") || "None", "clusters"),
      Gateways: status.gateways?.map((line) => h("div", line)),
    }),
    table(status.checks, { Check: (check) => check.name, State: (check) => badge(check.ok ? "OK" : "Failed"), Detail: (check) => check.detail }),
  ]);
  const room = live(capacity);
  poll(signal, 2, async () => load.update(await call("GET", "api/load")));
  poll(signal, 5, async () => {
    const [status, bidders, gateways] = await Promise.all(["status", "bidders", "gateways"].map((path) => call("GET", "api/" + path)));
    alerts.update(status);
    health.update(status);
    room.update(bidders.items, gateways.items);
  });
  const signOut = () => call("DELETE", "session").then(() => location.reload());
  return [
    h("h1", "Overview"), section("Alerts", alerts), section("The last ten minutes", load), section("Capacity", room),
    section("Daemon", health, h("div.row", button("Sign out", signOut))),
  ];
}
