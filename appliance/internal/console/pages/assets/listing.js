// The frame of the operator's lists: it follows a route, names accounts, and filters by what a row shows.
import { call, poll } from "./app.js";
import { h, live } from "./dom.js";
import { empty, field, table } from "./widgets.js";

const most = 200;
const handles = new Map();

// account shows a handle, or the DID until that is known.
export function account(did) {
  if (!handles.has(did)) handles.set(did, did);
  return h("span", { title: did }, handles.get(did));
}

// The daemon answers with the DID while it looks a handle up, so those are asked for again, in turns.
async function askForHandles() {
  const unknown = [...handles].filter(([did, handle]) => did === handle).slice(0, 64).map(([did]) => did);
  if (unknown.length === 0) return;
  const found = await call("GET", "api/handles", unknown.map((did) => ["did", did]));
  for (const did of unknown) {
    handles.delete(did);
    handles.set(did, found[did] ?? did);
  }
}

// narrow returns ways to draw only what shows some text. Buttons and links are the same in each row, and do not count.
function narrow(text) {
  const shows = (...parts) => h("div", parts.flat(Infinity).map((part) => [part, " "])).textContent.toLowerCase().includes(text);
  const limited = (all, matches, draw) => {
    const found = text ? all.filter(matches) : all;
    if (found.length === 0 && all.length > 0) return empty("Nothing shows this text. Shorten it.");
    return [draw(found.slice(0, most)), found.length > most && empty(`These are the newest ${most} of ${found.length}. Filter to see others.`)];
  };
  return {
    table: (rows, columns, ...ifEmpty) =>
      limited(rows, (row) => shows(Object.entries(columns).map(([name, cell]) => name && cell(row))), (found) => table(found, columns, ...ifEmpty)),
    each: (items, draw) => limited(items, (item) => shows(draw(item)), (found) => found.map(draw)),
  };
}

// listing calls draw with a route's objects, newest first, and with the filter.
export function listing(signal, title, path, draw) {
  let items;
  const filter = field("Filter", { type: "search", name: "filter", oninput: () => items && list.update() });
  const list = live(() => draw(items, narrow(filter.control.value.trim().toLowerCase())));
  poll(signal, 3, async () => {
    const order = ({ metadata }) => metadata.creationTimestamp + metadata.uid;
    items = (await call("GET", path)).items.map((item) => ({ status: {}, ...item })).sort((a, b) => order(b).localeCompare(order(a)));
    list.update();
    await askForHandles();
    list.update();
  });
  return [h("h1", title), filter, list];
}
