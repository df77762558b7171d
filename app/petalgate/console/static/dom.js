// Builds and updates elements. A string child is always text.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const TOAST_MS = 2500;

export const byId = (id) => document.getElementById(id);

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) setAttribute(element, name, value);
  }
  element.append(...present(children));
  return element;
}

/** Makes `parent` show `children`, in place, so that focus, selection and scrolling survive. */
export function patch(parent, ...children) {
  const [old, fresh] = [[...parent.childNodes], present(children)];
  fresh.forEach((child, index) => {
    const [node, wanted] = [old[index], child instanceof Node ? child : new Text(child)];
    if (!node) parent.append(wanted);
    else if (node.nodeName !== wanted.nodeName) node.replaceWith(wanted);
    else if (node instanceof Text) patchText(node, wanted.data);
    else patchElement(node, wanted);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text !== node.data) node.appendData(text.slice(node.length));
}

function patchElement(node, wanted) {
  for (const name of node.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (!wanted.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  }
  patch(node, ...wanted.childNodes);
}

function setAttribute(element, name, value) {
  // The content security policy refuses the attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

let toastTimer;

export function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), TOAST_MS);
}

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no Clipboard API over plain HTTP, as on a home network.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    removeEventListener("copy", fill);
    if (!copied) return toast("The browser would not copy");
  }
  toast("Copied");
}

export function codeBlock(caption, code) {
  const button = h("button", { class: "quiet", type: "button", "data-copy-code": "" }, "Copy");
  return h("figure", { class: "code" }, h("figcaption", {}, h("span", {}, caption), button), h("pre", {}, code));
}

addEventListener("click", ({ target }) => {
  if (!target.closest("[data-copy-code]")) return;
  // Control characters do not show here, and a terminal would act on them.
  copy(target.closest("figure").querySelector("pre").textContent.replace(/[^\P{Cc}\n\t]/gu, ""));
});
