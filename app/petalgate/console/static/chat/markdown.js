// Shows a growing text as Markdown. The gateway renders and sanitises it; see console/markdown.py.

import { json, sleep } from "../api.js";
import { codeBlock, h, patch } from "../dom.js";
import { highlight } from "./highlight.js";

const MAX_CHARACTERS = 2 ** 15;
const PAUSE_MS = 80;
const RETRY_MS = 1000;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;

// The one way from a string to HTML that the content security policy leaves open.
const policy = window.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });
// One request at a time, however many replies a reload brings back.
let queue = Promise.resolve();

function render(text) {
  const rendered = queue.then(() => json("POST", "console/markdown", { body: { text: text.toWellFormed() } }));
  queue = rendered.catch(() => {});
  return rendered;
}

/** Not `dir="auto"`, which ignores the text of a nested list or quote that has a direction of its own. */
const directionOf = ({ textContent }) => (RIGHT_TO_LEFT.test(textContent.match(/\p{L}/u)?.[0] ?? "") ? "rtl" : "ltr");

function elements(html) {
  const template = h("template");
  template.innerHTML = policy?.createHTML(html) ?? html;
  for (const code of template.content.querySelectorAll("pre > code")) {
    const language = code.className.replace(/^language-/, "");
    code.parentNode.replaceWith(codeBlock(code.dataset.info || "text", h("code", {}, highlight(code.textContent, language))));
  }
  for (const block of template.content.querySelectorAll("ul, ol, blockquote, table")) block.dir = directionOf(block);
  return [...template.content.children];
}

export class MarkdownView {
  #settled = h("div");
  #open = h("div");
  #settledLength = 0;
  #text = "";
  #shown = "";
  #busy = false;
  #wanted = false;
  element = h("div", { class: "markdown" }, this.#settled, this.#open);

  /**
   * `text` must begin with the text of the call before. What could not be rendered is tried again.
   * A `whole` text shows as it is until it has been rendered.
   */
  show(text, whole) {
    this.#text = text.replace(/\r\n?/g, "\n");
    this.#wanted = true;
    if (whole && !this.#shown && this.#text) this.#showPlain();
    if (!this.#busy) this.#catchUp();
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#wanted && this.#shown !== this.#text) {
      this.#wanted = false;
      try {
        await this.#renderOnce();
        this.#wanted = true;
        await sleep(PAUSE_MS);
      } catch {
        this.#showPlain();
        await sleep(RETRY_MS);
      }
    }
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
