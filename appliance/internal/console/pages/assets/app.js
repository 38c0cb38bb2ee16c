// What both consoles share: calls, polling and the choice of a page.
import { fill, h } from "./dom.js";
import { empty, link } from "./widgets.js";

// trouble shows what is wrong with the connection, or with nothing clears it.
export function trouble(text = "") {
  Object.assign(document.querySelector("#trouble"), { textContent: text, hidden: !text });
}

// call returns an answer's JSON, file or text. Its error has the answer's status and name.
export async function call(method, path, input, headers) {
  const query = method === "GET" && input ? "?" + new URLSearchParams(input) : "";
  const body = method === "GET" ? undefined : JSON.stringify(input ?? {});
  const response = await fetch(path + query, { method, body, headers }).catch(() => {
    throw new Error("Berth does not answer. Check your connection, and try again.");
  });
  const type = response.headers.get("Content-Type") ?? "";
  const answer = await (type.includes("json") ? response.json() : type.includes("octet-stream") ? response.blob() : response.text());
  if (response.ok) return answer;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  if (answer.error === "GrantEnded" && method !== "GET") dispatchEvent(new Event("grantended"));
  const message = answer.message ?? `the server answered ${response.status}: try again`;
  throw Object.assign(new Error(message[0].toUpperCase() + message.slice(1) + "."), { status: response.status, name: answer.error });
}

// poll repeats a step while its page is shown.
export async function poll(signal, seconds, step) {
  for (let first = true, failed = false; !signal.aborted; first = false) {
    try {
      if (first || !document.hidden) await step();
      if (failed) trouble();
      failed = false;
    } catch (error) {
      if (!signal.aborted) trouble(error.message);
      failed = true;
    }
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

let shown = new AbortController();

// show replaces the page with one that page(signal) returns. The signal ends with the page.
export function show(page, tabs = {}, current) {
  shown.abort();
  shown = new AbortController();
  trouble();
  document.querySelector("dialog")?.close();
  fill(document.querySelector("nav"), Object.entries(tabs).map(([path, name]) => h("a", { href: "#/" + path, "aria-current": path === current && "page" }, name)));
  const main = document.querySelector("main");
  fill(main, page(shown.signal));
  document.title = `${main.querySelector("h1")?.textContent} · ${document.querySelector(".brand").textContent}`;
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

// place returns the parts of the address after #/.
export function place() {
  try {
    return location.hash.slice(2).split("/").map(decodeURIComponent);
  } catch {
    return ["?"];
  }
}

export const noPage = () => [h("h1", "No such page"), empty("Go to the ", link("first page"), ".")];
