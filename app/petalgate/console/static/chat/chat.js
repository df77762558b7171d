// The chat view: the conversation, and what the user can do to it.

import { byId, copy, patch, toast } from "../dom.js";
import { count } from "../format.js";
import { Follower, newReply } from "./reply.js";
import { chosenModel, offerModels, readSettings } from "./settings.js";
import { asCurl, asPython } from "./snippets.js";
import { savedTurns } from "../storage.js";
import { TurnView } from "./turn.js";

const NEAR_END_PIXELS = 48;
const [list, message, scroller] = ["turns", "message", "scroller"].map(byId);

/** Each is { question, reply }. */
let turns = savedTurns.read([]);
let follower = null;
let atEnd = true;

export function resumeChat() {
  for (const turn of turns) {
    const view = append(turn);
    if (!turn.reply.over) follow(turn, view);
  }
  showControls();
}

export function showModels({ models, status, error }) {
  offerModels(models.map((model) => model.id));
  const model = models.find(({ id }) => id === chosenModel());
  const nodes = status?.nodes.filter((node) => node.model === model?.id).length;
  let text = "No worker has connected yet. One may still be loading its model.";
  if (error) text = error.status === 401 ? "This gateway needs an API key." : "Waiting for the gateway…";
  if (model) text = nodes ? `${model.id}, spread over ${count(nodes, "node")}` : model.id;
  patch(byId("welcome-text"), text);
}

/** The messages up to the question of turn `index`. An earlier one that got no answer is left out, so that roles alternate. */
function messagesFor(index) {
  const answered = turns.slice(0, index).filter(({ reply }) => reply.text);
  const earlier = answered.flatMap(({ question, reply }) => [
    { role: "user", content: question },
    { role: "assistant", content: reply.text },
  ]);
  return [...earlier, { role: "user", content: turns[index].question }];
}

function ask(question, { again = false } = {}) {
  const settings = !follower && question.trim() && readSettings();
  if (!settings) return false;
  if (again) {
    turns.pop();
    list.lastChild.remove();
  }
  const turn = { question: question.toWellFormed(), reply: newReply(settings) };
  turns.push(turn);
  atEnd = true;
  follow(turn, append(turn), messagesFor(turns.length - 1));
  return true;
}

function append({ question, reply }) {
  const view = new TurnView(question);
  view.show(reply);
  list.append(view.element);
  return view;
}

async function follow({ reply }, view, messages) {
  let savedStatus = null;
  const mine = new Follower(reply, () => {
    view.show(reply, mine.reconnecting);
    // Saving when the status changes is enough: after a reload, the gateway has the text in between.
    if (reply.id && reply.status !== savedStatus) save();
    savedStatus = reply.id && reply.status;
  });
  follower = mine;
  showControls();
  await mine.run(messages);
  if (follower === mine) follower = null;
  save();
  showControls();
}

function save() {
  if (!savedTurns.write(turns)) toast("This conversation cannot be kept over a reload");
}

function showControls() {
  if (document.activeElement === byId(follower ? "send" : "stop") && matchMedia("(pointer: fine)").matches) message.focus();
  byId("send").hidden = Boolean(follower);
  byId("stop").hidden = !follower;
  byId("welcome").hidden = turns.length > 0;
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

message.oninput = fitMessage;
message.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, and while composing, Enter picks a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (ask(message.value)) message.value = "";
  fitMessage();
};
byId("starters").onclick = ({ target }) => target.matches("button") && ask(target.textContent);
// Stop appears where Send was, so the second click of a double click must not stop the reply.
byId("stop").onclick = ({ detail }) => {
  if (detail < 2) follower?.stop();
};
byId("new-chat").onclick = () => {
  follower?.stop();
  follower = null;
  turns = [];
  list.replaceChildren();
  save();
  showControls();
  message.focus();
};
list.onclick = ({ target }) => {
  if (!target.dataset.action) return;
  const index = [...list.children].indexOf(target.closest(".turn"));
  const { question, reply } = turns[index];
  const actions = {
    retry: () => ask(question, { again: true }),
    text: () => copy(reply.text),
    curl: () => copy(asCurl(reply.settings, messagesFor(index))),
    python: () => copy(asPython(reply.settings, messagesFor(index))),
  };
  actions[target.dataset.action]();
};
addEventListener("keydown", ({ key, isComposing }) => {
  const taken = isComposing || byId("chat").hidden || document.querySelector("dialog[open], :popover-open");
  if (key === "Escape" && !taken) follower?.stop();
});
addEventListener("pagehide", save);

// The view follows the reply until the reader scrolls up.
let lastTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const below = scrollHeight - scrollTop - clientHeight;
  atEnd = scrollTop < lastTop ? below < 2 : atEnd || below < NEAR_END_PIXELS;
  lastTop = scrollTop;
};
new ResizeObserver(() => atEnd && scroller.scrollTo(0, scroller.scrollHeight)).observe(list);
