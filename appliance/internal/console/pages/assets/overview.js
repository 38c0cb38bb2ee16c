// The machine at a glance: alerts, load, capacity and health.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { stateOfObject } from "./fleet.js";
import { badge, button, bytes, code, empty, facts, link, problem, section, when } from "./widgets.js";

function plot(title, samples, key, amount) {
  const last = samples.at(-1), { used, total } = last[key];
  const span = Math.max((new Date(last.at) - new Date(samples[0].at)) / 1000, 60);
  const points = samples.map((sample) => [span - (new Date(last.at) - new Date(sample.at)) / 1000, (100 - 100 * sample[key].used / sample[key].total).toFixed(1)]);
  return h("figure",
    h("figcaption", h("strong", title), h("span", amount(used), " of ", amount(total), key === "cpu" && " cores")),
    h("svg", { viewBox: `0 0 ${span} 100`, preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` },
      [25, 50, 75].map((y) => h("line", { x2: span, y1: y, y2: y })),
      h("polygon", { points: [[points[0][0], 100], ...points, [span, 100]].join(" ") }),
      h("polyline", { points: points.join(" ") })),
    h("small", `The last ${Math.round(span / 60)} min`));
}

const gauge = (title, used, total, amount = String) => h("figure",
  h("figcaption", title, h("span.figure", amount(used), total < 0 ? ", no limit" : [" of ", amount(total)])),
  total > 0 && h("meter", { value: used, max: total, "aria-label": title }));
export const mebibytes = (size) => bytes(size * 2 ** 20);
const words = (name) => name[0].toUpperCase() + name.slice(1).replace(/[A-Z]/g, (letter) => " " + letter.toLowerCase());

function capacity(bidders, gateways) {
  const part = (kind, { metadata, status = {} }, gauges) => [
    h("div.row", h("h3", `${kind} ${metadata.namespace}/${metadata.name}`), badge(status.phase ?? "Pending"), status.message && h("small", status.message)),
    h("div.plots", gauges(status)),
  ];
  return [
    bidders.map((bidder) => part("Bidder", bidder, ({ capacity, free }) => free && [
      gauge("CPUs sold", capacity.cpus - free.cpus, capacity.cpus),
      gauge("Memory sold", capacity.memoryMiB - free.memoryMiB, capacity.memoryMiB, mebibytes),
    ])),
    bidders.length === 0 && empty("This machine sells no VMs. Run ", code("berth market up"), ", or configure ", code("market.bidder"), "."),
    gateways.map((gateway) => part("Gateway", gateway, ({ usage = [] }) =>
      usage.map(({ name, used, limit }) => gauge(words(name), used, limit, name.includes("Bytes") ? bytes : String)))),
  ];
}

export function overviewPage(signal) {
  const load = live((samples) => (samples.length === 0 ? empty("The first sample is on its way.") : h("div.plots",
    plot("CPU", samples, "cpu", (cores) => String(+cores.toFixed(1))), plot("Memory", samples, "memory", bytes), plot("Disk", samples, "disk", bytes))));
  const alerts = live(({ alerts = [], checks }) => {
    const all = [...checks.filter((check) => !check.ok).map((check) => `${check.name}: ${check.detail}`), ...alerts];
    return all.length === 0 ? empty("Nothing needs your attention.") : [all.map(problem), h("p.soft", "The ", link("logs", "logs"), " may say more.")];
  });
  const health = live((status, clusters) => facts({
    Version: status.version,
    Started: when(status.startedAt),
    Clusters: link(Object.entries(Object.groupBy(clusters, stateOfObject)).map(([state, those]) => `${those.length} ${state}`).sort().join(", ") || "None", "clusters"),
    Gateways: status.gateways?.map((line) => h("div", line)),
    ...Object.fromEntries(status.checks.map((check) => [words(check.name), [badge(check.ok ? "OK" : "Failed"), " ", check.detail]])),
  }));
  const room = live(capacity);
  poll(signal, 2, async () => load.update(await call("GET", "api/load")));
  poll(signal, 5, async () => {
    const [status, clusters, bidders, gateways] = await Promise.all(["status", "clusters", "bidders", "gateways"].map((path) => call("GET", "api/" + path)));
    alerts.update(status);
    health.update(status, clusters.items);
    room.update(bidders.items, gateways.items);
  });
  const signOut = () => call("DELETE", "session").then(() => location.reload());
  return [
    h("h1", "Overview"), section("Alerts", alerts), section("Load", load), section("Capacity", room),
    section("Daemon", health, h("div.row", button("Sign out", signOut))),
  ];
}
