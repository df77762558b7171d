// The Node SDK, and an EventSource that reconnects by itself as a browser's does.
import assert from "node:assert/strict";
import { EventSource } from "eventsource";
import OpenAI from "openai";

const client = new OpenAI();
const ask = { model: process.env.MODEL, temperature: 0 };
const input = "What is the capital of France?";
const messages = [{ role: "user", content: input }];

const text = await client.chat.completions.stream({ ...ask, messages }).finalContent();
assert.match(text, /Paris/);
assert.equal((await client.responses.stream({ ...ask, input }).finalResponse()).output_text, text);

const parameters = { type: "object", properties: { city: { enum: ["Paris", "Rome"] } }, required: ["city"] };
const tool = { type: "function", function: { name: "look_up", parameters } };
const called = await client.chat.completions
  .stream({ ...ask, messages, tools: [tool], tool_choice: { type: "function", function: { name: "look_up" } } })
  .finalMessage();
assert.match(JSON.parse(called.tool_calls[0].function.arguments).city, /^(Paris|Rome)$/);
assert.equal((await client.embeddings.create({ model: ask.model, input })).data[0].embedding.length, 576);

const { id } = await client.responses.create({ ...ask, input, background: true });
const source = new EventSource(`${client.baseURL}/responses/${id}?stream=true`);
let heard = "";
source.addEventListener("response.output_text.delta", (event) => (heard += JSON.parse(event.data).delta));
// It reconnects once after the end, and is then told to stop.
await new Promise((resolve) => (source.onerror = () => source.readyState === source.CLOSED && resolve()));
assert.equal(heard, text);
console.log("passed");
