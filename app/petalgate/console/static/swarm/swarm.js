// The swarm view: block maps, charts, nodes, workers and events. It also passes each poll on to the other admin views.

import { byId, h } from "../dom.js";
import { NONE, duration, number, span } from "../format.js";
import { charts, record } from "./charts.js";
import { patchKeyed } from "./keyed.js";
import { modelCard, nodeBadge, nodeName } from "./map.js";
import { modelsView } from "./models.js";
import { adminKeyNotice, badge, card, gauge, moment, notice, table } from "./parts.js";
import { requestsView } from "./requests.js";

const MAX_EVENTS = 100;
const STATE_TONES = { ready: "good", draining: "warn", connecting: "warn", stopped: "" };
const EVENT_TONES = { started: "good", joined: "good", lost: "bad", stopped: "" };

const board = byId("board");
// Oldest first. They include those that this page saw of earlier runs of the gateway.
let events = [];

const hint = (text) => h("p", { class: "hint" }, text);
const measured = (seconds) => (seconds ? duration(seconds) : NONE);
const wrapped = (text) => h("span", { class: "wrapped" }, text ?? NONE);

function meter(used, capacity) {
  if (!capacity) return NONE;
  return h("span", { class: "meter" }, gauge(used / capacity, used >= 0.9 * capacity ? "full" : ""), `${number(used)} / ${number(capacity)}`);
}

function versionOf(process, status) {
  if (!process.version) return process.stock ? "stock Petals" : "unknown";
  return [process.version, process.version !== status.version && [" ", badge("differs", "warn")]];
}

function nodeTable(status) {
  const { nodes, workers, models } = status;
  const columns = {
    Node: (node) => h("span", { class: "label" }, nodeName(node), nodeBadge(node, nodes)),
    Model: models.length > 1 && ((node) => wrapped(node.model)),
    Blocks: (node) => span(node.blocks),
    Active: (node) => node.active,
    Step: (node) => measured(node.step_seconds),
    "Round trip": (node) => measured(node.round_trip_seconds),
    Version: (node) => versionOf(node, status),
    "KV cache, tokens": (node) => meter(node.kv_used_tokens, node.kv_capacity_tokens),
  };
  const connected = workers.filter((worker) => worker.id && worker.state !== "lost");
  const alone = connected.every((worker) => worker.local || models.find(({ id }) => id === worker.model)?.kind !== "chat");
  const empty = !connected.length ? "Unknown: no worker is connected." : alone ? "None: each worker holds its whole model." : "No worker is connected to a node.";
  return card("Nodes", nodes.length ? table(columns, nodes, (node) => node.peer_id) : hint(empty));
}

function workerTable(status) {
  const state = (worker) => (worker.stopped ? "stopped" : worker.state);
  const columns = {
    Worker: (worker) => h("span", { class: "name" }, h("b", {}, worker.id ?? NONE)),
    Address: (worker) => wrapped(worker.address),
    Model: status.models.length > 1 && ((worker) => wrapped(worker.model)),
    State: (worker) => badge(state(worker), STATE_TONES[state(worker)] ?? "bad"),
    Version: (worker) => versionOf(worker, status),
    Waiting: (worker) => worker.waiting,
    Active: (worker) => meter(worker.active, worker.max_active),
  };
  return card("Workers", status.workers.length ? table(columns, status.workers, (worker) => worker.address) : hint("None has registered."));
}

function eventList() {
  const item = ({ time, kind, text }) => h("li", { class: EVENT_TONES[kind.split("_").at(-1)] ?? "warn", "data-key": `${time} ${text}` }, moment(time), h("span", {}, text));
  return card("Events", h("ol", { tabindex: 0 }, events.toReversed().map(item)));
}

function gatewayLine({ version, started_at, draining }) {
  const state = draining && [" ", badge("Shutting down", "warn"), " It finishes its streams, and refuses new requests."];
  return h("p", { class: "gateway hint", "data-key": "gateway" }, `Gateway ${version}, started `, moment(started_at), ".", state);
}

function overview(status) {
  const of = (model, items) => items.filter((item) => item.model === model.id);
  const nodes = [...status.nodes, ...status.absent_nodes].sort((a, b) => a.blocks[0] - b.blocks[0] || a.blocks[1] - b.blocks[1]);
  const rank = (model) => (model.state === "stopped" ? 2 : model.kind === "chat" ? 0 : 1);
  const cards = status.models.toSorted((a, b) => rank(a) - rank(b)).map((model) => modelCard(model, of(model, nodes), of(model, status.workers)));
  const waiting = notice("No model yet", h("p", {}, "No worker has connected. One may still be loading its model; else start one with ", h("code", {}, "petalgate worker"), "."));
  return [gatewayLine(status), h("div", { class: "stack", "data-key": "maps" }, cards.length ? cards : waiting), charts(), nodeTable(status), workerTable(status), eventList()];
}

export function showSwarm(state) {
  const { models, status, error } = state;
  const offline = Boolean(error) && error.status !== 401;
  // While the gateway is unreachable, the last status stays on the page, marked as stale.
  board.classList.toggle("stale", offline && board.querySelector(".charts") !== null);
  if (status) {
    record(status);
    events = [...events.filter(({ time }) => time < status.started_at), ...status.events].slice(-MAX_EVENTS);
    patchKeyed(board, overview(status));
  } else if (models && !offline) {
    patchKeyed(board, adminKeyNotice("swarm", "It shows the addresses of the machines."));
  } else if (!board.classList.contains("stale")) {
    patchKeyed(board, notice("Waiting for the gateway…"));
  }
  modelsView.show(state);
  requestsView.show(state);
}
