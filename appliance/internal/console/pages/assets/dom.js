// Builds elements. Text is only ever appended as text, and the page's policy forbids the other ways.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// h("a.button", {href}, "text") returns an element. The attributes may be left out, and one called onX is a listener.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const drawn = ["svg", "line", "polyline", "polygon"].includes(tag);
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries({ class: classes.filter(Boolean).join(" ") || false, ...attributes })) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

export const fill = (element, ...children) => element.replaceChildren(...present(children));

// live returns an element whose update() draws it again. Parts that have not changed stay, with their focus and selection.
export function live(draw) {
  const element = h("div.live");
  element.update = (...args) => {
    const focused = element.contains(document.activeElement) && document.activeElement;
    merge(element, h("div", draw(...args)));
    if (focused && !focused.isConnected) (focused.closest("section")?.querySelector("button, a") ?? document.querySelector("main")).focus({ preventScroll: true });
  };
  return element;
}

// A button is never changed in place, since its listener knows what it was drawn for.
function merge(old, wanted) {
  const nodes = [...wanted.childNodes];
  while (old.childNodes.length > nodes.length) old.lastChild.remove();
  nodes.forEach((node, i) => {
    const there = old.childNodes[i];
    if (!there) old.append(node);
    else if (there.isEqualNode(node) || there.ariaDisabled && there.ariaLabel === node.ariaLabel && there.textContent === node.textContent) return;
    else if (node.nodeName !== "BUTTON" && there.cloneNode().isEqualNode(node.cloneNode())) merge(there, node);
    else there.replaceWith(node);
  });
}
