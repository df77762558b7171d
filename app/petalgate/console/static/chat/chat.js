// The chat view: the open conversation, the replies that are running, and what the user can do to them.

import { currentKey } from "../api.js";
import { focusMessage, moveDraft, onCompose, setDraft, showBusy, showDraft } from "./composer.js";
import * as store from "./conversations.js";
import { byId, copy, patch, toast } from "../dom.js";
import { count } from "../format.js";
import { onHistory, showHistory } from "./history.js";
import { keyMissing, keyProblem } from "../key.js";
import { chosenEntry, chosenModel, onPick, readModels, showPicker } from "./picker.js";
import { Follower, newReply } from "./reply.js";
import { ownerKey, release, releaseAllBut } from "./responses.js";
import { scrollToEnd } from "./scroll.js";
import { onSetting, readSettings, showSettings } from "./settings.js";
import { asCurl, asPython } from "./snippets.js";
import { randomId, savedSettings } from "../storage.js";
import { TurnView } from "./turn.js";

// A browser opens six connections to a host, and the console needs some for other calls.
const MAX_RUNNING = 3;

const list = byId("turns");
/** The follower of each conversation that has a reply running. */
const followers = new Map();
/** The view of each turn of the open conversation. */
const views = new Map();
let gateway = null;
let pollNow;
let keyInUse = currentKey();

export function startChat(poll) {
  pollNow = poll;
  open(store.openConversation());
  for (const conversation of store.conversations()) {
    const { reply } = conversation.turns.at(-1);
    if (ownerKey(reply) !== undefined) resume(conversation, { again: true });
  }
  releaseAllBut([...followers.values()].map(({ reply }) => reply));
}

/** Takes the state of each poll. */
export async function showChat(state) {
  gateway = state;
  if (keyInUse !== (keyInUse = currentKey())) resume(store.openConversation(), { again: true });
  // Markdown that the gateway could not render before is tried again.
  if (!state.error) showTurns();
  await readModels(state);
  showModel();
}

function showModel() {
  showPicker(store.openConversation());
  if (!gateway) return;
  const [{ models, status, error }, model] = [gateway, chosenEntry()];
  const nodes = status?.nodes.filter((node) => node.model === (model?.root ?? model?.id)).length;
  let text = models.length ? "None of this gateway's models can chat." : "No worker has connected yet. One may still be loading its model.";
  if (model) text = nodes ? `${model.id}, spread over ${count(nodes, "node")}` : model.id;
  if (error) text = error.status === 401 ? keyProblem(error) : "Waiting for the gateway…";
  patch(byId("welcome-text"), text);
}

function showTurn(turn) {
  const follower = followers.get(store.openConversation());
  views.get(turn)?.show(turn, follower?.reply === turn.reply && follower.reconnecting);
}

function showTurns() {
  for (const turn of store.openConversation().turns) {
    if (!views.has(turn)) list.append(views.set(turn, new TurnView(turn.question)).get(turn).element);
    showTurn(turn);
  }
}

function show() {
  const conversation = store.openConversation();
  showTurns();
  showModel();
  showBusy(followers.has(conversation));
  showHistory((each) => followers.has(each));
  byId("welcome").hidden = conversation.turns.length > 0;
  byId("unsaved").hidden = !store.isUnsaved(conversation);
}

function open(conversation) {
  store.setOpen(conversation);
  views.clear();
  list.replaceChildren();
  showSettings(conversation.settings);
  showDraft(conversation.turns.length ? conversation.id : "new");
  resume(conversation, { again: true });
  show();
  scrollToEnd();
}

const openNew = () => open(store.newConversation(store.openConversation().settings));

/** Follows the replies that have not ended. With `again`, also another tab's that this one could not read before. */
function resume(conversation, { again = false } = {}) {
  const turn = !followers.has(conversation) && conversation.turns.find(({ reply }) => !reply.over || (again && reply.elsewhere));
  if (!turn) return;
  if (turn.reply.elsewhere) Object.assign(turn.reply, { over: false, elsewhere: false, keyRefused: false, status: "in_progress", requestId: null });
  follow(conversation, turn, false);
}

/** With `turn`, its question is asked again. */
function ask(question, turn) {
  const conversation = store.openConversation();
  const settings = !followers.has(conversation) && question.trim() && !keyMissing() && readSettings();
  if (!settings) return false;
  if (followers.size >= MAX_RUNNING) return toast(`${MAX_RUNNING} chats are being answered. Wait for one, or stop it.`);
  conversation.settings.model = chosenModel();
  conversation.updated = Date.now();
  moveDraft(conversation.id);
  const reply = newReply({ model: chosenModel(), ...settings });
  if (turn) Object.assign(turn, { earlier: store.answerOf(turn).text ? store.answerOf(turn) : undefined, reply });
  else conversation.turns.push((turn = { id: randomId(), question: question.toWellFormed(), reply }));
  follow(conversation, turn, true);
  scrollToEnd();
  return true;
}

function follow(conversation, turn, fresh) {
  const reply = turn.reply;
  let saved;
  const changed = () => {
    // Saving at these changes is enough: after a reload, the gateway has the text in between.
    if (saved === (saved = [reply.id, reply.status, reply.over, Boolean(reply.text)].join())) return showTurn(turn);
    if (reply.over) followers.delete(conversation);
    if (reply.keyRefused) pollNow();
    store.save(conversation);
    reconcile(conversation);
  };
  const follower = new Follower(reply, changed);
  followers.set(conversation, follower);
  changed();
  follower.run(store.messagesFor(conversation, turn), fresh);
}

/** Another tab may have ended, replaced, added or deleted a reply. */
function reconcile(conversation) {
  const follower = followers.get(conversation);
  if (follower && !conversation.turns.some(({ reply }) => reply === follower.reply)) follower.stop();
  if (conversation === store.openConversation()) resume(conversation);
  show();
}

function afterDelete(conversation) {
  setDraft(conversation.id, "");
  if (conversation === store.openConversation()) openNew();
  reconcile(conversation);
}

function changeSetting(name, value) {
  const conversation = store.openConversation();
  conversation.settings[name] = value;
  savedSettings.write(conversation.settings);
  store.save(conversation);
  show();
}

onSetting(changeSetting);
onPick(changeSetting);
onCompose({ ask, stop: () => followers.get(store.openConversation())?.stop() });
onHistory({
  open(conversation, click) {
    open(conversation);
    focusMessage(click);
  },
  remove(conversation, click) {
    const { reply } = conversation.turns.at(-1);
    if (!followers.has(conversation) && (!reply.over || reply.elsewhere)) release(reply, ownerKey(reply) ?? currentKey());
    store.remove(conversation);
    afterDelete(conversation);
    if (byId("history-panel").matches(":popover-open")) byId("history-panel").querySelector("button").focus();
    else focusMessage(click);
  },
});
store.watchOtherTabs((conversation) => {
  if (!conversation.turns.length) return afterDelete(conversation);
  if (conversation === store.openConversation()) showSettings(conversation.settings);
  reconcile(conversation);
});
byId("new-chat").onclick = (click) => {
  if (store.openConversation().turns.length) openNew();
  focusMessage(click);
};
byId("starters").onclick = (click) => {
  if (click.target.matches("button") && ask(click.target.textContent)) focusMessage(click);
};
list.onclick = (click) => {
  if (!click.target.dataset.action) return;
  const [turn, view] = [...views].find(([, { element }]) => element.contains(click.target));
  const [{ text, settings }, messages] = [store.answerOf(turn), store.messagesFor(store.openConversation(), turn)];
  const actions = {
    retry: () => ask(turn.question, turn) && focusMessage(click),
    text: () => copy(text),
    raw: () => {
      view.raw = !view.raw;
      showTurn(turn);
    },
    curl: () => copy(asCurl(settings, messages)),
    python: () => copy(asPython(settings, messages)),
  };
  actions[click.target.dataset.action]();
};
addEventListener("pagehide", () => [...followers.keys()].forEach(store.save));
