// What the Swarm, Models and Requests views are built from.

import { h } from "../dom.js";
import { dateTime } from "../format.js";

export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const notice = (title, ...text) => h("section", { class: "notice", "data-key": "notice" }, h("h2", {}, title), text);
export const gauge = (share, kind = "") => h("span", { class: `gauge ${kind}`, style: `--share: ${Math.min(share, 1)}` });

export function card(title, ...content) {
  return h("section", { class: `card ${title.toLowerCase()}`, "aria-label": title, "data-key": title }, h("h2", {}, title), content);
}

export function moment(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  return h("time", { datetime: date.toISOString(), title: date.toString() }, dateTime(unixSeconds));
}

/** `columns` maps each heading to a function from an item to its cell, or to false to leave the column out. */
export function table(columns, items, keyOf) {
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const row = (item) => h("tr", { "data-key": keyOf(item) }, shown.map(([name, cell]) => h("td", { "data-label": name }, cell(item))));
  return h("table", {}, h("thead", {}, h("tr", {}, shown.map(([name]) => h("th", { scope: "col" }, name)))), h("tbody", {}, items.map(row)));
}

export function adminKeyNotice(view, reason) {
  const button = h("button", { class: "primary", type: "button", "data-ask-key": "" }, "Enter a key");
  const how = h("p", {}, `${reason} Make one with `, h("code", {}, "petalgate keys create NAME --admin"), ".");
  return notice(`The ${view} view needs an admin key`, how, button);
}
