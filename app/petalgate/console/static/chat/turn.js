// How one question and its reply look.

import { h, patch } from "../dom.js";
import { count, duration, number, sentence } from "../format.js";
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

const action = (name, label) => h("button", { class: "quiet", type: "button", "data-action": name }, label);

export class TurnView {
  #reasoning = h("div");
  #markdown = new MarkdownView();
  #footer = h("footer");

  constructor(question) {
    const reply = h("div", { class: "reply" }, this.#reasoning, this.#markdown.element, this.#footer);
    this.element = h("article", { class: "turn" }, h("p", { class: "question", dir: "auto" }, question), reply);
  }

  show(reply, reconnecting = false) {
    this.element.ariaBusy = !reply.over;
    patch(this.#reasoning, reply.reasoning && h("details", {}, h("summary", {}, "Reasoning"), h("p", { class: "plain" }, reply.reasoning.trim())));
    this.#markdown.show(reply.text);
    const waiting = waitingFor(reply, reconnecting);
    const requestId = reply.requestId && h("small", {}, `Request ${reply.requestId}`);
    patch(
      this.#footer,
      reply.status === "failed" && h("p", { class: "failure", role: "alert" }, sentence(reply.error), requestId),
      h("p", { class: "facts" }, waiting && h("span", { class: "working" }, waiting), facts(reply).map((fact) => h("span", {}, fact))),
      reply.over &&
        h("div", { class: "actions" }, action("retry", "Retry"), reply.text && action("text", "Copy"), action("curl", "Copy as curl"), action("python", "Copy as Python")),
    );
  }
}
