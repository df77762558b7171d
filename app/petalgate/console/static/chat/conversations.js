// The conversations that the browser keeps, which all its tabs share.
//
// Each is { id, updated, settings, turns }, and a turn is { id, question, reply, earlier? }.
// `earlier` is the reply that a retry replaces, until the new one has text.

import { own } from "./responses.js";
import { conversationIdOf, randomId, savedConversation, savedConversationIds, savedOpen, savedSettings, savedTurns } from "../storage.js";

const known = new Map();
const unsaved = new Set();
let open;

export const answerOf = ({ reply, earlier }) => (reply.text || !earlier ? reply : earlier);
export const openConversation = () => open;
export const isUnsaved = (conversation) => unsaved.has(conversation);
export const conversations = () => [...known.values()].sort((a, b) => b.updated - a.updated);
export const newConversation = (settings, turns = []) => ({ id: randomId(), updated: Date.now(), settings: { ...settings }, turns });

/** The messages up to the question of `turn`. An earlier one that got no answer is left out, so that roles alternate. */
export function messagesFor({ turns }, turn) {
  const answered = turns.slice(0, turns.indexOf(turn)).filter((each) => answerOf(each).text);
  const earlier = answered.flatMap((each) => [
    { role: "user", content: each.question },
    { role: "assistant", content: answerOf(each).text },
  ]);
  return [...earlier, { role: "user", content: turn.question }];
}

export function setOpen(conversation) {
  open = conversation;
  // The tab's own storage holds a conversation that is empty, or that the shared storage has no room for.
  savedOpen.write(known.has(open.id) && !unsaved.has(open) ? { id: open.id } : open);
}

export function save(conversation) {
  if (conversation.turns.length) {
    const slot = savedConversation(conversation.id);
    merge(conversation, read(conversation.id));
    for (const turn of conversation.turns) if (turn.reply.text) delete turn.earlier;
    known.set(conversation.id, conversation);
    if (slot.write(conversation)) unsaved.delete(conversation);
    else unsaved.add(conversation);
  }
  if (conversation === open) setOpen(open);
}

export function remove(conversation) {
  savedConversation(conversation.id).write(null);
  known.delete(conversation.id);
  unsaved.delete(conversation);
  conversation.turns = [];
  [...unsaved].forEach(save);
}

/** Calls `changed` when another tab has changed or deleted a conversation. */
export function watchOtherTabs(changed) {
  addEventListener("storage", ({ key }) => {
    const id = conversationIdOf(key);
    if (!id) return;
    const [ours, theirs] = [known.get(id), read(id)];
    if (ours && theirs) merge(Object.assign(ours, { settings: theirs.settings, updated: theirs.updated }), theirs);
    else if (theirs) known.set(id, theirs);
    else if (ours) remove(ours);
    if (ours || theirs) changed(ours ?? theirs);
  });
}

function read(id) {
  const stored = savedConversation(id).read(null);
  return stored?.settings && stored.turns?.length && stored.turns.every?.((turn) => turn?.reply) ? stored : null;
}

/** Takes the turns that `theirs` adds, and its replies that are later attempts or have ended. */
function merge({ turns }, theirs) {
  const ended = (reply) => Number(reply.over && !reply.elsewhere);
  for (const turn of theirs?.turns ?? []) {
    const ours = turns.find(({ id }) => id === turn.id);
    if (!ours) turns.push(turn);
    else if ((turn.reply.began - ours.reply.began || ended(turn.reply) - ended(ours.reply)) > 0) Object.assign(ours, { earlier: undefined }, turn);
  }
}

function fromEarlierVersion() {
  const turns = savedTurns.read([]).map(({ question, reply }) => ({ id: randomId(), question, reply: { ...reply, tag: randomId(), began: 0 } }));
  for (const { reply } of turns) if (!reply.over) own(reply);
  return turns.length ? newConversation(savedSettings.read({}), turns) : null;
}

for (const stored of savedConversationIds().map(read)) if (stored) known.set(stored.id, stored);
const last = savedOpen.read({});
open = fromEarlierVersion() ?? (last.turns ? last : known.get(last.id)) ?? newConversation(savedSettings.read({}));
// First, since the tab's storage may not have room for both forms.
savedTurns.write(null);
save(open);
