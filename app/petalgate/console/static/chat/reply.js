// One reply, run as a background response so that it outlives its connection and the page.

import { ApiError, call, events, sleep } from "../api.js";

const MAX_RECONNECTS = 60;
const MAX_PAUSE_MS = 5000;
const PASSING = [0, 429, 502, 503, 504];
const TEXTS = { "response.output_text.delta": "text", "response.reasoning_text.delta": "reasoning" };
const ENDS = ["response.completed", "response.incomplete", "response.failed"];

/** Plain data, which a reload can go on from: `text` and `reasoning` hold the events up to `cursor`. */
export const newReply = (settings) => ({ settings, id: null, cursor: -1, text: "", reasoning: "", status: "queued", over: false });

async function forget(id) {
  for (let failures = 0; failures < MAX_RECONNECTS; failures++) {
    const error = await call("DELETE", `v1/responses/${id}`).then(() => null, (error) => error);
    if (!PASSING.includes(error?.status)) return;
    await sleep(Math.min(250 * 2 ** failures, MAX_PAUSE_MS));
  }
}

export class Follower {
  #reply;
  #changed;
  #abort = new AbortController();
  #stopping = false;
  #sentAt = null;
  #firstAt = null;
  reconnecting = false;

  constructor(reply, changed) {
    this.#reply = reply;
    this.#changed = changed;
  }

  /** Without `messages`, it picks up a reply that an earlier page began. */
  async run(messages) {
    const reply = this.#reply;
    try {
      if (messages) await this.#start(messages);
      if (!reply.id) throw new ApiError("the connection was lost before the gateway took the request");
      if (!reply.over) await this.#resume();
    } catch (error) {
      const status = this.#stopping ? "cancelled" : "failed";
      Object.assign(reply, { over: true, status, error: error.message, requestId: error.requestId });
    }
    this.reconnecting = false;
    this.#changed();
    // The tab holds the conversation, so the gateway need not. This also ends a reply that was given up on.
    if (reply.id) forget(reply.id);
  }

  async stop() {
    this.#stopping = true;
    // Without an id there is nothing to cancel yet; the first event brings it.
    if (!this.#reply.id) return;
    const cancelled = await call("POST", `v1/responses/${this.#reply.id}/cancel`).catch(() => null);
    if (!cancelled) this.#abort.abort();
  }

  async #start(input) {
    const { model, system, sampling } = this.#reply.settings;
    const { max_tokens, ...rest } = sampling;
    const body = { model, instructions: system || undefined, input, max_output_tokens: max_tokens, ...rest };
    this.#sentAt = performance.now();
    await this.#read("POST", "v1/responses", { ...body, background: true, stream: true });
  }

  async #resume() {
    const reply = this.#reply;
    // Events that are replayed after a reconnection come in a burst, which says nothing about speed.
    this.#sentAt = this.#firstAt = null;
    reply.resumed = true;
    for (let failures = 0; !reply.over; failures++) {
      const before = reply.cursor;
      this.reconnecting = true;
      this.#changed();
      if (failures) await sleep(Math.min(125 * 2 ** failures, MAX_PAUSE_MS));
      try {
        await this.#read("GET", `v1/responses/${reply.id}?stream=true&starting_after=${reply.cursor}`);
      } catch (error) {
        if (!PASSING.includes(error.status) || this.#abort.signal.aborted) throw error;
      }
      if (reply.cursor > before) failures = 0;
      if (failures >= MAX_RECONNECTS) throw new ApiError("the connection to the gateway was lost");
    }
  }

  async #read(method, path, body) {
    for await (const event of events(method, path, body, this.#abort.signal)) {
      this.reconnecting = false;
      this.#take(event);
      this.#changed();
    }
  }

  #take(event) {
    const [reply, { type, response }, now] = [this.#reply, event, performance.now()];
    if (type === "error") throw new ApiError(event.message, 500);
    reply.cursor = event.sequence_number;
    if (response) Object.assign(reply, { id: response.id, status: response.status });
    if (type === "response.created" && this.#stopping) this.stop();
    if (type in TEXTS) {
      reply[TEXTS[type]] += event.delta;
      if (this.#sentAt !== null && this.#firstAt === null) {
        this.#firstAt = now;
        reply.firstTokenSeconds = (now - this.#sentAt) / 1000;
      }
    }
    if (ENDS.includes(type)) {
      Object.assign(reply, { over: true, error: response.error?.message, tokens: response.usage?.output_tokens });
      if (this.#firstAt !== null && reply.tokens > 1 && now > this.#firstAt) {
        reply.tokensPerSecond = (1000 * (reply.tokens - 1)) / (now - this.#firstAt);
      }
    }
  }
}
