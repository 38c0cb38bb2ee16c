// The parts that pages are made of.
import { h } from "./dom.js";

export const section = (title, ...children) => h("section", h("h2", title), children);
export const empty = (...text) => h("p.empty", text);
export const code = (text) => h("code", text);
// A message has its commands in backticks.
const marked = (text) => (typeof text === "string" ? text.split("`").map((part, i) => (i % 2 ? code(part) : part)) : text);
export const problem = (text) => h("p.problem", { role: "alert" }, marked(text));
export const link = (text, ...path) => h("a", { href: "#/" + path.map(encodeURIComponent).join("/") }, text);
export const facts = (rows) => h("dl", Object.entries(rows).map(([name, value]) => value && [h("dt", name), h("dd", value)]));

const tones = {
  good: ["Ready", "Running", "Succeeded", "Held", "Valid", "Chosen", "OK", "In use"],
  busy: ["Starting", "Initializing", "Pending", "Bidding", "Adopting", "Provisioning", "Joining", "Requesting", "Releasing", "Stopping", "Deleting", "Draining"],
  bad: ["Failed", "Failing", "Lost", "Unavailable", "Refused"],
};

// stateOf has a plainer word than a cluster's phase.
export function stateOf({ phase, running, sleeping, reason }) {
  if (phase === "Draining") return "Deleting";
  if (!running) return reason === "Stopped" ? "Stopped" : "Stopping";
  return sleeping ? "Sleeping" : { Initializing: "Starting", Unavailable: "Failed" }[phase] ?? phase;
}

export const badge = (state) => h("span.badge." + (Object.keys(tones).find((tone) => tones[tone].includes(state)) ?? ""), state);

// table has a column for each entry of columns, whose function returns a row's cell.
export function table(rows, columns, ...ifEmpty) {
  if (!rows?.length) return empty(ifEmpty);
  const cells = (row) => Object.entries(columns).map(([name, cell]) => h("td", { "data-label": name }, h("div", cell(row))));
  return h("table", h("thead", h("tr", Object.keys(columns).map((name) => h("th", name)))), h("tbody", rows.map((row) => h("tr", cells(row)))));
}

export const when = (at, style = { dateStyle: "medium", timeStyle: "short" }) => at && h("time", { datetime: at }, new Date(at).toLocaleString([], style));

export function bytes(size = 0) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 4);
  return h("span.figure", `${+(size / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`);
}

// attempt runs what a button asks for, once at a time, and shows a failure in the button's section.
async function attempt(button, action) {
  if (button.ariaDisabled) return;
  const place = button.closest("section, main");
  place.querySelector(":scope > .problem.of-action")?.remove();
  button.ariaDisabled = "true";
  try {
    await action();
  } catch (error) {
    place.append(h("p.problem.of-action", { role: "alert" }, marked(error.message)));
  } finally {
    button.ariaDisabled = null;
  }
}

// forgetFailures takes away what earlier actions failed with, once that no longer holds.
export const forgetFailures = () => document.querySelectorAll(".problem.of-action").forEach((failure) => failure.remove());

export function save(fileName, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// about says, for a button among several like it, what it acts on.
export const button = (label, action, { style = "", about } = {}) =>
  h("button." + style, { type: "button", "aria-label": about && `${label} ${about}`, onclick: (event) => attempt(event.currentTarget, action) }, label);

// form calls action with the values of its fields.
export function form(label, action, ...fields) {
  const submit = h("button.primary", label);
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(submit, () => action(Object.fromEntries(new FormData(event.target)), event.target));
  };
  return h("form", { onsubmit }, fields.length > 0 && h("div.fields", fields), h("div.row", submit));
}

const verbatim = { autocomplete: "off", autocapitalize: "none", spellcheck: "false" };

export const field = (label, attributes, hint) => h("label", label, h("input", { ...verbatim, ...attributes }), hint && h("small", hint));
export const area = (label, attributes, text, hint) => h("label", label, h("textarea", { ...verbatim, rows: 3, ...attributes }, text), h("small", hint));
export const choice = (label, name, options) => h("label", label, h("select", { name }, options.map(([text, value]) => h("option", { value }, text))));

// confirm asks before something that cannot be undone. Cancel has the focus.
export function confirm(question, consequence, label, details) {
  const dialog = h("dialog", { "aria-label": question }, h("form", { method: "dialog" }, h("h2", question), h("p", consequence), details,
    h("div.row", h("button", { autofocus: true }, "Cancel"), h("button.danger", { value: "yes" }, label))));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    dialog.remove();
    resolve(dialog.returnValue === "yes");
  }));
}

// logView returns an element whose show(text) stays at the end unless the reader has scrolled away.
export function logView(label) {
  const view = h("pre", { tabindex: 0, role: "region", "aria-label": label });
  view.show = (text) => {
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    if (view.textContent !== text) view.textContent = text;
    if (atEnd) view.scrollTop = view.scrollHeight;
  };
  return view;
}
