// How one question and its reply look.

import { h, patch } from "../dom.js";
import { count, duration, number, sentence } from "../format.js";
import { answerOf } from "./conversations.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = { cancelled: "Stopped", incomplete: "Reached the token limit" };

function waitingFor(reply, reconnecting) {
  if (reply.over) return "";
  if (reconnecting) return "Reconnecting…";
  if (reply.status === "queued") return "Waiting for a worker…";
  if (reply.text) return "Writing…";
  return reply.reasoning ? "Thinking…" : "Reading the prompt…";
}

function facts(reply) {
  return [
    ENDINGS[reply.status],
    reply.status === "completed" && !reply.text && "The model wrote nothing",
    reply.firstTokenSeconds && `First token in ${duration(reply.firstTokenSeconds)}`,
    reply.tokensPerSecond && `${number(reply.tokensPerSecond)} tokens/s`,
    reply.tokens && count(reply.tokens, "token"),
    reply.over && reply.resumed && reply.status !== "failed" && "Resumed",
  ].filter(Boolean);
}

const action = (name, label, more) => h("button", { class: "quiet", type: "button", "data-action": name, ...more }, label);

export class TurnView {
  #reasoning = h("div");
  #markdown = new MarkdownView();
  #rendered = null;
  #raw = h("pre", { class: "raw" });
  #footer = h("footer");
  raw = false;

  constructor(question) {
    const reply = h("div", { class: "reply" }, this.#reasoning, this.#markdown.element, this.#raw, this.#footer);
    this.element = h("article", { class: "turn" }, h("p", { class: "question", dir: "auto" }, question), reply);
  }

  show(turn, reconnecting = false) {
    const [reply, answer] = [turn.reply, answerOf(turn)];
    const reasoning = (reply.over ? answer : reply).reasoning;
    this.element.ariaBusy = !reply.over;
    patch(this.#reasoning, reasoning && h("details", {}, h("summary", {}, "Reasoning"), h("p", { class: "plain" }, reasoning.trim())));
    this.#showText(answer);
    const waiting = waitingFor(reply, reconnecting);
    const requestId = reply.requestId && h("small", {}, `Request ${reply.requestId}`);
    const notes = answer === reply ? facts(reply) : [ENDINGS[reply.status], "Showing the earlier reply"].filter(Boolean);
    const ofText = answer.text && [action("text", "Copy"), action("raw", "Raw", { "aria-pressed": String(this.raw) })];
    patch(
      this.#footer,
      reply.status === "failed" && h("p", { class: "failure", role: "alert" }, sentence(reply.error), requestId),
      h("p", { class: "facts" }, waiting && h("span", { class: "working" }, waiting), notes.map((note) => h("span", {}, note))),
      reply.over && h("div", { class: "actions" }, action("retry", "Retry"), ofText, action("curl", "Copy as curl"), action("python", "Copy as Python")),
    );
  }

  #showText(answer) {
    if (this.#rendered && this.#rendered !== answer) {
      const old = this.#markdown;
      this.#markdown = new MarkdownView();
      old.element.replaceWith(this.#markdown.element);
    }
    this.#rendered = answer;
    this.#markdown.show(answer.text, answer.over);
    this.#markdown.element.hidden = this.raw;
    this.#raw.hidden = !this.raw;
    patch(this.#raw, this.raw && answer.text);
  }
}
