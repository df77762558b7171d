// Updates lists in place, so that focus, selection and an open row stay with their item when others come or go.

import { patch } from "../dom.js";

const keyOf = (node) => node.dataset?.key;

/** As `patch`, but where all of an element's children have a `data-key`, they are matched by it. */
export function patchKeyed(parent, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  align(parent, wanted);
  patch(parent, wanted);
}

function align(parent, wanted) {
  if (wanted.length && wanted.every((child) => keyOf(child) !== undefined)) reorder(parent, wanted);
  wanted.forEach((child, index) => {
    const node = parent.childNodes[index];
    if (node instanceof Element && node.nodeName === child.nodeName) align(node, [...child.childNodes]);
  });
}

function reorder(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    if (keys.has(keyOf(node)) && !kept.has(keyOf(node))) kept.set(keyOf(node), node);
    else node.remove();
  }
  wanted.forEach((child, index) => {
    const node = kept.get(keyOf(child)) ?? document.createElement(child.localName);
    kept.delete(keyOf(child));
    // Moving an element takes its focus, so only one that is out of place is moved.
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}
