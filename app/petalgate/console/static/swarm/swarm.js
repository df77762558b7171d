// The swarm view: block maps, charts, nodes, workers and events.

import { charts, record } from "./charts.js";
import { byId, h, patch } from "../dom.js";
import { NONE, clock, duration, number, span } from "../format.js";
import { blockMap, nodeName } from "./map.js";

// How long a node that has gone stays on the map, unless another takes its blocks first.
const LOST_SECONDS = 60;
const STATE_TONES = { ready: "good", draining: "warn", connecting: "warn" };
const EVENT_TONES = { worker_joined: "good", node_joined: "good", worker_lost: "bad", node_lost: "bad" };

const board = byId("board");
let known = [];

function withLost({ nodes, models, time }) {
  const unserved = ({ model, blocks: [start, end] }) =>
    models.some(({ id, gaps }) => id === model && gaps.some(({ blocks }) => blocks[0] < end && start < blocks[1]));
  const replaced = (old) => nodes.some((node) => !known.some(({ peer_id }) => peer_id === node.peer_id) && span(node.blocks) === span(old.blocks));
  const lost = known
    .filter((old) => !old.draining && !nodes.some((node) => node.peer_id === old.peer_id) && !replaced(old))
    .map((old) => ({ lostAt: time, ...old }))
    .filter((old) => time - old.lostAt < LOST_SECONDS || (unserved(old) && !nodes.some((node) => span(node.blocks) === span(old.blocks))));
  return [...nodes, ...lost].sort((a, b) => a.blocks[0] - b.blocks[0] || a.blocks[1] - b.blocks[1]);
}

function meter(used, capacity) {
  if (!capacity) return NONE;
  const share = Math.min(used / capacity, 1);
  const gauge = h("span", { class: share >= 0.9 ? "gauge full" : "gauge", style: `--share: ${share}` });
  return h("span", { class: "meter" }, gauge, `${number(used)} / ${number(capacity)}`);
}

function table(title, columns, rows, empty) {
  const cell = (content, index) => h("td", { "data-label": columns[index] }, content);
  const head = h("thead", {}, h("tr", {}, columns.map((name) => h("th", { scope: "col" }, name))));
  const body = h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map(cell))));
  return card(title, rows.length ? h("table", {}, head, body) : h("p", { class: "hint" }, empty));
}

const card = (title, content) => h("section", { class: `card ${title.toLowerCase()}`, "aria-label": title }, h("h2", {}, title), content);
const measured = (seconds) => (seconds ? duration(seconds) : NONE);
const notice = (title, ...text) => h("section", { class: "notice" }, h("h2", {}, title), text);

function nodeTable({ nodes, workers }) {
  const rows = nodes.map((node) => [
    [nodeName(node), node.stock && h("span", { class: "badge" }, "stock"), node.draining && h("span", { class: "badge warn" }, "draining")],
    span(node.blocks),
    node.active,
    measured(node.step_seconds),
    measured(node.round_trip_seconds),
    meter(node.kv_used_tokens, node.kv_capacity_tokens),
  ]);
  const alone = workers.length > 0 && workers.every((worker) => worker.local);
  const empty = alone ? "None: each worker holds the whole model." : "No worker is connected to a node.";
  return table("Nodes", ["Node", "Blocks", "Active", "Step", "Round trip", "KV cache, tokens"], rows, empty);
}

function workerTable({ workers, models }) {
  const rows = workers.map((worker) => [
    h("span", { class: "name", title: worker.address }, h("b", {}, worker.id ?? NONE), models.length > 1 ? worker.model : worker.address.replace(/^unix:.*\//, "")),
    h("span", { class: `badge ${STATE_TONES[worker.state] ?? "bad"}` }, worker.state),
    worker.waiting,
    meter(worker.active, worker.max_active),
  ]);
  return table("Workers", ["Worker", "State", "Waiting", "Active"], rows, "None has registered.");
}

function eventList({ events }) {
  const item = ({ time, kind, text }) => h("li", { class: EVENT_TONES[kind] ?? "warn" }, h("time", {}, clock(time)), h("span", {}, text));
  return card("Events", events.length ? h("ol", { tabindex: 0 }, events.toReversed().map(item)) : h("p", { class: "hint" }, "Nothing has happened yet."));
}

function overview(status) {
  const of = (model, items) => items.filter((item) => item.model === model.id);
  const maps = status.models.map((model) => blockMap(model, of(model, known), of(model, status.workers)));
  const waiting = notice("No model yet", h("p", {}, "No worker has connected. One may still be loading its model; else start one with ", h("code", {}, "petalgate worker"), "."));
  return [h("div", { class: "maps" }, maps.length ? maps : waiting), charts(), nodeTable(status), h("div", { class: "pair" }, workerTable(status), eventList(status))];
}

export function showSwarm({ models, status, error }) {
  const offline = Boolean(error) && error.status !== 401;
  // While the gateway is unreachable, the last status stays on the page, marked as stale.
  board.classList.toggle("stale", offline && board.querySelector(".charts") !== null);
  if (status) {
    record(status);
    known = withLost(status);
    patch(board, overview(status));
  } else if (models && !offline) {
    const button = h("button", { class: "primary", type: "button", "data-ask-key": "" }, "Enter a key");
    patch(board, notice("The swarm view needs an admin key", h("p", {}, "It shows the addresses of the machines. Make one with ", h("code", {}, "petalgate keys create NAME --admin"), "."), button));
  } else if (!board.classList.contains("stale")) {
    patch(board, notice("Waiting for the gateway…"));
  }
}
