// The list of earlier conversations.

import { conversations, openConversation } from "./conversations.js";
import { byId, h, patch } from "../dom.js";

const TITLE_CHARACTERS = 80;
const DATE = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

const titleOf = ({ turns }) => turns[0].question.trim().slice(0, TITLE_CHARACTERS).toWellFormed();

function item(conversation, busy) {
  const { id, updated } = conversation;
  const note = busy ? h("small", { class: "working" }, "Writing…") : h("small", {}, DATE.format(updated));
  const current = conversation === openConversation() && "true";
  const cross = h("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, h("path", { d: "M6 6l8 8M14 6l-8 8" }));
  return h(
    "li",
    {},
    h("button", { type: "button", "data-open": id, "aria-current": current }, h("span", { dir: "auto" }, titleOf(conversation)), note),
    h("button", { class: "icon", type: "button", "data-delete": id, title: "Delete", "aria-label": `Delete ${titleOf(conversation)}` }, cross),
  );
}

export function showHistory(isBusy) {
  patch(byId("history"), conversations().map((conversation) => item(conversation, isBusy(conversation))));
}

export function onHistory({ open, remove }) {
  byId("history").onclick = (event) => {
    const { open: opened, delete: deleted } = event.target.closest("button")?.dataset ?? {};
    const conversation = conversations().find(({ id }) => id === (opened ?? deleted));
    if (opened) {
      byId("history-panel").togglePopover(false);
      open(conversation, event);
    } else if (deleted && confirm(`Delete this chat?\n\n${titleOf(conversation)}`)) remove(conversation, event);
  };
}
