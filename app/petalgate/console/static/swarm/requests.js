// The Requests view: recent requests, and where the time of each went.

import { h } from "../dom.js";
import { NONE, count, duration, number, percent, shortId, span } from "../format.js";
import { AdminView } from "./admin-view.js";
import { patchKeyed } from "./keyed.js";
import { badge, gauge, moment, table } from "./parts.js";

const LIMIT = 100;

const known = (value, format) => (value == null ? NONE : format(value));
const hopName = (hop) => (hop.peer_id ? `node ${shortId(hop)}` : "the worker");
const stepSeconds = ({ hops }) => hops.reduce((sum, hop) => sum + hop.seconds, 0);
const slowest = ({ hops }) => hops.reduce((a, b) => (b.seconds > a.seconds ? b : a));
const share = (hop, request) => hop.seconds / (stepSeconds(request) || 1);

function slowestHop(request) {
  if (!request.hops.length) return NONE;
  const hop = slowest(request);
  const part = request.hops.length > 1 ? `${percent(share(hop, request))} of a step` : "the only hop";
  return [hopName(hop), h("small", {}, `${span(hop.blocks)} · ${part}`)];
}

function outcome({ status, reason }) {
  // A stream can fail after its 200.
  return badge(status ?? NONE, status >= 500 ? "bad" : status >= 400 || reason ? "warn" : "good");
}

function tokens({ prompt_tokens, completion_tokens, cached_tokens }) {
  if (prompt_tokens == null) return NONE;
  return [`${number(prompt_tokens)} / ${known(completion_tokens, number)}`, cached_tokens > 0 && h("small", {}, `${number(cached_tokens)} cached`)];
}

const COLUMNS = Object.entries({
  Request: (request) => [h("b", {}, request.route), h("small", {}, [request.model, request.key && `key ${request.key}`].filter(Boolean).join(" · "))],
  Time: (request) => moment(request.time),
  Status: outcome,
  "Tokens in / out": tokens,
  Queue: (request) => known(request.queue_seconds, duration),
  "First token": (request) => known(request.first_token_seconds, duration),
  Total: (request) => known(request.seconds, duration),
  "Tokens/s": (request) => known(request.tokens_per_second, number),
  "Slowest hop": slowestHop,
});

function hopTable(request) {
  const columns = {
    Hop: (hop) => [h("span", { title: hop.peer_id }, hopName(hop)), " ", request.hops.length > 1 && hop === slowest(request) && badge("slowest", "warn")],
    Blocks: (hop) => span(hop.blocks),
    Steps: (hop) => number(hop.steps),
    "Per step": (hop) => (hop.steps ? duration(hop.seconds / hop.steps) : NONE),
    Total: (hop) => duration(hop.seconds),
    Share: (hop) => h("span", { class: "meter" }, gauge(share(hop, request)), percent(share(hop, request))),
  };
  return table(columns, request.hops, (hop) => `${hop.peer_id} ${span(hop.blocks)}`);
}

function row(request) {
  const cells = COLUMNS.map(([name, cell]) => h("span", { "data-label": name }, cell(request)));
  const facts = Object.entries({ "Request id": request.id, "Trace id": request.trace_id, Moves: request.moves }).filter(([, value]) => value != null);
  const remark = [request.reason, request.moves > 0 && `${count(request.moves, "move")} to another worker or node`].filter(Boolean).join(" · ");
  return h(
    "details",
    // A client can choose its request's id, and use it again.
    { class: "request", "data-key": `${request.time} ${request.id}` },
    h("summary", {}, cells, remark && h("span", { class: "remark" }, remark)),
    h("dl", {}, facts.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
    request.hops.length > 0 && hopTable(request),
  );
}

const pause = h("input", { type: "checkbox" });
const list = h("div");

function draw(answer) {
  if (!answer) return patchKeyed(list);
  if (pause.checked && list.firstChild) return;
  if (!answer.data.length) return patchKeyed(list, h("p", { class: "hint", "data-key": "none" }, "None has ended since the gateway started."));
  patchKeyed(list, h("div", { class: "headings", "aria-hidden": "true", "data-key": "headings" }, COLUMNS.map(([name]) => h("span", {}, name))), answer.data.map(row));
}

export const requestsView = new AdminView({
  name: "requests",
  path: `admin/requests?limit=${LIMIT}`,
  reason: "It shows every key's requests.",
  draw,
  content: h(
    "section",
    { class: "card", "aria-label": "Recent requests" },
    h("header", {}, h("h2", {}, "Recent requests"), h("span", { class: "hint" }, `The last ${LIMIT} that ended. Open one for its hops.`), h("label", { class: "check" }, pause, "Pause")),
    list,
  ),
});
