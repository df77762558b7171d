// A view of one admin route, which it reads at each of the monitor's polls while it is shown.

import { json } from "../api.js";
import { byId, h } from "../dom.js";
import { sentence } from "../format.js";
import { patchKeyed } from "./keyed.js";
import { adminKeyNotice, notice } from "./parts.js";

export class AdminView {
  #options;
  #notices = h("div");
  #content;
  #admin = false;
  #reading = false;
  #loaded = false;
  #round = 0;

  /** `content` is built once, and `draw` updates it from the route's answer, or from null to clear it. */
  constructor(options) {
    this.#options = options;
    this.#content = h("div", { class: "stack", hidden: "" }, options.content);
    byId(options.name).append(h("div", { class: "board" }, this.#notices, this.#content));
    addEventListener("viewchange", () => this.refresh());
  }

  /** Takes the monitor's state. */
  show({ models, status, error }) {
    const { name, reason, draw } = this.#options;
    this.#admin = Boolean(status);
    if (status) return this.#reading || this.refresh();
    // An answer that is on its way must not bring back what this key may not see.
    this.#round++;
    if (!models || (error && error.status !== 401)) return this.#fail(notice("Waiting for the gateway…"));
    this.#loaded = false;
    draw(null);
    this.#fail(adminKeyNotice(name, reason));
  }

  async refresh() {
    const { name, path, draw } = this.#options;
    if (!this.#admin || byId(name).hidden) return;
    const mine = ++this.#round;
    this.#reading = true;
    const { answer, error } = await json("GET", path).then((answer) => ({ answer }), (error) => ({ error }));
    this.#reading = false;
    if (mine !== this.#round) return;
    if (error) return this.#fail(notice(`The ${name} cannot be read`, h("p", {}, sentence(error.message))));
    this.#loaded = true;
    this.#content.hidden = false;
    this.#content.classList.remove("stale");
    patchKeyed(this.#notices);
    draw(answer);
  }

  /** What was read before stays on the page, marked as stale. */
  #fail(message) {
    this.#content.hidden = !this.#loaded;
    this.#content.classList.add("stale");
    patchKeyed(this.#notices, (this.#admin || !this.#loaded) && message);
  }
}
