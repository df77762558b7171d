// Shows a growing text as Markdown. The gateway renders and sanitises it; see console/markdown.py.

import { json, sleep } from "../api.js";
import { codeBlock, h, patch } from "../dom.js";
import { highlight } from "./highlight.js";

const MAX_CHARACTERS = 2 ** 15;
const PAUSE_MS = 80;
const RETRY_MS = 2000;
const MAX_RETRIES = 5;

// The one way from a string to HTML that the content security policy leaves open.
const policy = window.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });
// One request at a time, however many replies a reload brings back.
let queue = Promise.resolve();

function render(text) {
  const rendered = queue.then(() => json("POST", "console/markdown", { body: { text: text.toWellFormed() } }));
  queue = rendered.catch(() => {});
  return rendered;
}

function elements(html) {
  const template = h("template");
  template.innerHTML = policy?.createHTML(html) ?? html;
  for (const code of template.content.querySelectorAll("pre > code")) {
    const language = code.className.replace(/^language-/, "");
    code.parentNode.replaceWith(codeBlock(language || "text", h("code", {}, highlight(code.textContent, language))));
  }
  return [...template.content.children];
}

export class MarkdownView {
  #settled = h("div");
  #open = h("div");
  #settledLength = 0;
  #text = "";
  #shown = "";
  #busy = false;
  element = h("div", { class: "markdown" }, this.#settled, this.#open);

  /** `text` must begin with the text of the call before. */
  show(text) {
    this.#text = text.replace(/\r\n?/g, "\n");
    if (!this.#busy) this.#catchUp();
  }

  async #catchUp() {
    this.#busy = true;
    for (let failures = 0; this.#shown !== this.#text && failures < MAX_RETRIES; ) {
      try {
        await this.#renderOnce();
        failures = 0;
      } catch {
        this.#showPlain();
        failures++;
      }
      await sleep(failures ? RETRY_MS : PAUSE_MS);
    }
    if (this.#shown !== this.#text) this.#showPlain();
    this.#busy = false;
  }

  #showPlain() {
    patch(this.#open, h("p", { class: "plain" }, this.#text.slice(this.#settledLength)));
  }

  async #renderOnce() {
    const text = this.#text;
    const end = this.#settledLength + MAX_CHARACTERS;
    const piece = text.slice(this.#settledLength, end);
    const { settled, settled_lines: lines, open } = await render(piece);
    this.#settled.append(...elements(settled));
    for (const line of piece.split("\n", lines)) this.#settledLength += line.length + 1;
    const beyond = text.slice(end);
    patch(this.#open, elements(open), beyond && h("p", { class: "plain" }, beyond));
    // Once one block outgrows the limit, the rest stays plain text.
    if (!beyond || !lines) this.#shown = text;
  }
}
