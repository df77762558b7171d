// One reply, run as a background response so that it outlives its connection and the page.

import { ApiError, currentKey, events } from "../api.js";
import { keyProblem } from "../key.js";
import { MAX_ATTEMPTS, PASSING, findResponses, own, ownerKey, pause, release } from "./responses.js";
import { randomId } from "../storage.js";

// A request that was on its way at a reload gets this many looks before it is sent again.
const LOOKS = 4;
const TEXTS = { "response.output_text.delta": "text", "response.reasoning_text.delta": "reasoning" };
const ENDS = ["response.completed", "response.incomplete", "response.failed"];

/**
 * Plain data, which a reload can go on from: `text` and `reasoning` hold the events up to `cursor`.
 * The gateway finds the response by `tag` until the first event brings its `id`.
 */
export function newReply(settings) {
  const reply = { settings, tag: randomId(), began: Date.now(), id: null, cursor: -1, text: "", reasoning: "", status: "queued", over: false };
  own(reply);
  return reply;
}

export class Follower {
  #changed;
  #abort = new AbortController();
  #key;
  #sentAt = null;
  #firstAt = null;
  #refused = false;
  reconnecting = false;

  constructor(reply, changed) {
    this.reply = reply;
    this.#changed = changed;
    this.#key = ownerKey(reply) ?? currentKey();
  }

  /** Sends `messages` if the reply is `fresh`. Else it picks up a reply that another page began. */
  async run(messages, fresh) {
    const reply = this.reply;
    try {
      if (fresh) await this.#start(messages);
      else if (!reply.id) await this.#recover(messages);
      if (!reply.over) await this.#resume();
    } catch (error) {
      if (reply.over) return;
      const message = error.status === 401 ? keyProblem(error, this.#key) : error.message;
      // The tab that began the reply may yet finish it, and another key may read it.
      const elsewhere = ownerKey(reply) === undefined;
      this.#end({ status: "failed", error: message, requestId: error.requestId, keyRefused: error.status === 401, elsewhere });
    }
  }

  /** At once, whatever the state of the connection. The gateway is told as soon as it can be. */
  stop() {
    if (!this.reply.over) this.#end({ status: "cancelled" });
  }

  #end(fields) {
    Object.assign(this.reply, fields, { over: true });
    this.reconnecting = false;
    this.#abort.abort();
    this.#changed();
    // The browser has saved the reply by now, so the gateway need not keep it.
    if (!this.reply.elsewhere) release(this.reply, this.#key, this.#refused);
  }

  async #start(input) {
    const reply = this.reply;
    const { model, system, sampling } = reply.settings;
    const { max_tokens, ...rest } = sampling;
    const body = { model, instructions: system || undefined, input, max_output_tokens: max_tokens, ...rest };
    this.#sentAt = performance.now();
    let lost = new ApiError("the connection was lost before the gateway took the request");
    try {
      await this.#read("POST", "v1/responses", { ...body, metadata: { petalgate_tag: reply.tag }, background: true, stream: true });
    } catch (error) {
      this.#refused = error.status >= 400 && error.status < 500;
      if (reply.over || (reply.id ? !PASSING.includes(error.status) : error.status)) throw error;
      lost = error;
    }
    // The request may have arrived although no answer did.
    if (!reply.id && !(await this.#find().catch(() => false))) throw lost;
  }

  async #recover(messages) {
    for (let looks = 0, failures = 0; looks < LOOKS; await pause(looks + failures)) {
      try {
        if (this.reply.tag && (await this.#find())) return;
        looks++;
      } catch (error) {
        if (!PASSING.includes(error.status) || this.reply.over || ++failures > MAX_ATTEMPTS) throw error;
      }
    }
    if (ownerKey(this.reply) === undefined) throw new ApiError("the page was closed before the gateway took the request");
    await this.#start(messages);
  }

  async #find() {
    const [id = null] = await findResponses(this.reply.tag, this.#key);
    this.#abort.signal.throwIfAborted();
    return (this.reply.id = id);
  }

  async #resume() {
    const reply = this.reply;
    // Events that are replayed after a reconnection come in a burst, which says nothing about speed.
    this.#sentAt = this.#firstAt = null;
    reply.resumed = true;
    for (let failures = 0; !reply.over; failures++) {
      const before = reply.cursor;
      this.reconnecting = true;
      this.#changed();
      if (failures) await pause(failures);
      try {
        await this.#read("GET", `v1/responses/${reply.id}?stream=true&starting_after=${reply.cursor}`);
      } catch (error) {
        if (!PASSING.includes(error.status) || this.#abort.signal.aborted) throw error;
      }
      if (reply.cursor > before) failures = 0;
      if (failures >= MAX_ATTEMPTS) throw new ApiError("the connection to the gateway was lost");
    }
  }

  async #read(method, path, body) {
    for await (const event of events(method, path, body, this.#abort.signal, this.#key)) {
      if (this.reply.over) return;
      this.reconnecting = false;
      this.#take(event);
      if (!this.reply.over) this.#changed();
    }
  }

  #take(event) {
    const [reply, { type, response }, now] = [this.reply, event, performance.now()];
    // A gateway that shuts down hands the response on, so that error passes.
    if (type === "error") throw new ApiError(event.message, event.code === "model_unavailable" ? 503 : 500);
    reply.cursor = event.sequence_number;
    if (response) Object.assign(reply, { id: response.id, status: response.status });
    if (type in TEXTS) {
      reply[TEXTS[type]] += event.delta;
      if (this.#sentAt !== null && this.#firstAt === null) {
        this.#firstAt = now;
        reply.firstTokenSeconds = (now - this.#sentAt) / 1000;
      }
    }
    if (ENDS.includes(type)) {
      const tokens = response.usage?.output_tokens;
      if (this.#firstAt !== null && tokens > 1 && now > this.#firstAt) reply.tokensPerSecond = (1000 * (tokens - 1)) / (now - this.#firstAt);
      this.#end({ error: response.error?.message, tokens });
    }
  }
}
