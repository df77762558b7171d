// The message box with its draft, and Send and Stop.

import { byId } from "../dom.js";
import { savedDrafts } from "../storage.js";

const DOUBLE_PRESS_MS = 500;

const [form, message, send, stop] = ["composer", "message", "send", "stop"].map(byId);
const drafts = savedDrafts.read({});
let conversationId;
let stoppedAt = -Infinity;

/** Not after a tap, where it would bring up the phone's keyboard. A click by keyboard has no `detail`. */
export function focusMessage(click) {
  if (click?.detail === 0 || !matchMedia("(pointer: coarse)").matches) message.focus();
}

export function showDraft(id) {
  conversationId = id;
  message.value = drafts[id] ?? "";
  fit();
}

export function setDraft(id, text) {
  if (text) drafts[id] = text;
  else delete drafts[id];
  savedDrafts.write(drafts);
}

/** All empty conversations share one draft, which goes with the one that begins. */
export function moveDraft(id) {
  setDraft(conversationId, "");
  setDraft((conversationId = id), message.value);
}

export function showBusy(busy) {
  if (document.activeElement === (busy ? send : stop)) focusMessage();
  send.hidden = busy;
  stop.hidden = !busy;
}

function fit() {
  message.style.height = "auto";
  if (message.value) message.style.height = `${message.scrollHeight}px`;
}

/** `ask` returns whether it took the text. */
export function onCompose(actions) {
  message.oninput = () => {
    stoppedAt = -Infinity;
    setDraft(conversationId, message.value);
    fit();
  };
  message.onkeydown = (event) => {
    // A phone's keyboard has no Shift+Enter, and while composing, Enter picks a word.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (event.timeStamp - stoppedAt < DOUBLE_PRESS_MS || !actions.ask(message.value)) return;
    setDraft(conversationId, "");
    showDraft(conversationId);
  };
  // Each button appears where the other was, so the second click of a double click must do nothing.
  send.onclick = (event) => {
    if (event.detail > 1) event.preventDefault();
  };
  stop.onclick = (event) => {
    if (event.detail > 1) return;
    // A second tap or Enter is not counted in `detail`.
    if (event.pointerType !== "mouse") stoppedAt = event.timeStamp;
    actions.stop();
    focusMessage(event);
  };
  addEventListener("keydown", ({ key, isComposing }) => {
    const taken = isComposing || byId("chat").hidden || document.querySelector("dialog[open], :popover-open");
    if (key === "Escape" && !taken) actions.stop();
  });
  addEventListener("resize", fit);
  addEventListener("viewchange", fit);
}
