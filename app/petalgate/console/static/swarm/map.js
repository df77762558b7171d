// A model's blocks, with each node's span on them.

import { codeBlock, h } from "../dom.js";
import { count, duration, number, percent, shortId, span } from "../format.js";
import { badge } from "./parts.js";

const MAX_TICKS = 8;
const SLOW_FACTOR = 2;
const MODEL_STATES = { serving: ["Serving", "good"], shutting_down: ["Shutting down", "warn"], stopped: ["Stopped"], unavailable: ["Unavailable", "bad"] };

const placed = ([start, end]) => `--start: ${start}; --end: ${end}`;
const row = (key, label, ...content) => h("div", { class: "map-row", "data-key": key }, h("div", { class: "label" }, label), h("div", { class: "track" }, content));

export const nodeName = (node) => h("span", { class: "name", title: node.address || node.peer_id }, h("b", {}, shortId(node)), node.host);

function coverage(model, spans, watched) {
  return Array.from({ length: model.num_blocks }, (_, block) => {
    if (!watched) return h("i", { class: "unknown", title: `Block ${block}: unknown` });
    const holds = ([start, end]) => start <= block && block < end;
    const copies = spans.filter(holds).length;
    const kind = !copies || model.gaps.some((gap) => holds(gap.blocks)) ? "missing" : copies > 1 ? "spare" : "held";
    return h("i", { class: kind, title: `Block ${block}: ${kind === "missing" ? "no node" : count(copies, "holder")}` });
  });
}

function axis(blocks) {
  const step = [1, 2, 5, 10, 20, 50].find((size) => blocks / size <= MAX_TICKS) ?? 100;
  const ticks = Array.from({ length: Math.round(blocks / step) }, (_, index) => index * step);
  return [...ticks, blocks].map((block) => h("span", { class: "tick", style: placed([block, block]) }, block));
}

function bar(kind, blocks, note, detail) {
  const title = `Blocks ${span(blocks)}${note ? `, ${note}` : ""}${detail ?? ""}`;
  const notes = [note, detail].map((text) => text && h("span", {}, text));
  return h("div", { class: `bar ${kind}`, style: placed(blocks), title }, h("b", {}, span(blocks)), notes);
}

/** Whether its step takes, per block, much longer than those of the model's other nodes. */
export function isSlow(node, nodes) {
  const perBlock = ({ step_seconds, blocks: [start, end] }) => step_seconds / (end - start);
  const others = nodes.filter((other) => other !== node && other.model === node.model && other.step_seconds && !other.state).map(perBlock);
  const median = others.sort((a, b) => a - b)[others.length >> 1];
  return perBlock(node) > SLOW_FACTOR * median;
}

/** What is wrong with a node, as a word: a short bar has no room for it, and colour alone would not do. */
export function nodeBadge(node, nodes) {
  const word = node.state ?? (node.draining ? "draining" : isSlow(node, nodes) && "slow");
  return word && badge(word, { lost: "bad", unknown: "" }[word] ?? "warn");
}

function nodeBar(node, nodes) {
  if (node.state) return bar(node.state, node.blocks, node.state);
  if (node.draining) return bar("draining", node.blocks, "draining");
  if (!node.step_seconds) return bar(node.active ? "busy" : "", node.blocks);
  const slow = isSlow(node, nodes);
  const detail = [" a step", slow && "slow", node.active && `${node.active} active`].filter(Boolean).join(" · ");
  return bar(`${node.active ? "busy" : ""} ${slow ? "slow" : ""}`, node.blocks, duration(node.step_seconds), detail);
}

function slowestHop(model, live) {
  const timed = live.filter((node) => node.step_seconds);
  if (timed.length < 2 || model.gaps.length) return "";
  const slowest = timed.reduce((a, b) => (b.step_seconds > a.step_seconds ? b : a));
  const total = timed.reduce((sum, node) => sum + node.step_seconds, 0);
  // With replicas there are several routes, and so no one total.
  const oneRoute = timed.length === live.length && live.every((node, index) => node.blocks[0] === (live[index - 1]?.blocks[1] ?? 0));
  const share = oneRoute ? `of a step's ${duration(total)} (${percent(slowest.step_seconds / total)})` : "a step";
  return `Slowest hop: node ${shortId(slowest)}, blocks ${span(slowest.blocks)}, takes ${duration(slowest.step_seconds)} ${share}.`;
}

// Else a line could break between the dashes of a flag and its name.
const words = (command) => command.split(/( )/).map((word) => (word === " " ? word : h("span", {}, word)));

function gapCommands({ gaps }) {
  // A command that names no blocks is the same for every gap.
  const commands = [...new Set(gaps.map((gap) => gap.command))];
  const blocks = (command) => gaps.filter((gap) => gap.command === command).map((gap) => span(gap.blocks)).join(", ");
  const figures = commands.map((command) => codeBlock(`To fill blocks ${blocks(command)}, run`, h("code", { class: "command" }, words(command))));
  return h("div", { class: "gaps" }, figures, gaps[0]?.note && h("p", { class: "hint" }, gaps[0].note));
}

function blockMap(model, nodes, local, watched) {
  const whole = [0, model.num_blocks];
  const live = nodes.filter((node) => !node.state);
  const spans = [...live.map((node) => node.blocks), ...local.map(() => whole)];
  const legend = Object.entries(watched ? { held: "One holder", spare: "Two or more", missing: "None" } : { unknown: "Unknown" });
  const hop = watched ? slowestHop(model, live) : "No worker is connected, and only workers report on nodes. The nodes may well be running.";
  const workerName = (worker) => h("span", { class: "name", title: worker.address }, h("b", {}, "worker"), worker.id);
  return [
    h(
      "div",
      { class: "map", style: `--blocks: ${model.num_blocks}` },
      h("div", { class: "map-row axis", "aria-hidden": "true", "data-key": "axis" }, h("div", { class: "label" }), h("div", { class: "track" }, axis(model.num_blocks))),
      row("coverage", "Coverage", h("div", { class: "cells" }, coverage(model, spans, watched))),
      nodes.map((node) => row(`node ${node.peer_id}`, [nodeName(node), nodeBadge(node, nodes)], nodeBar(node, nodes))),
      local.map((worker) => row(`worker ${worker.id}`, workerName(worker), bar("", whole, "held by the worker itself"))),
      model.gaps.length > 0 && row("missing", h("b", { class: "error" }, "Missing"), model.gaps.map((gap) => bar("gap", gap.blocks, "no node"))),
    ),
    h("footer", {}, h("p", { class: "hop" }, hop), h("p", { class: "legend hint" }, legend.map(([kind, text]) => h("span", {}, h("i", { class: kind }), text)))),
    gapCommands(model),
  ];
}

/** `nodes` includes the absent ones, which have a `state`. */
export function modelCard(model, nodes, workers) {
  const connected = workers.filter((worker) => worker.state !== "lost");
  const local = connected.filter((worker) => worker.local);
  const mapped = model.kind === "chat" && model.state !== "stopped" && (connected.length > 0 || nodes.length > 0);
  const absence = model.state === "stopped" ? "unloaded, or its workers were shut down" : "no worker is connected";
  const size = model.kind === "chat" ? count(model.num_blocks, "block") : `whole in ${count(connected.length, "worker")}`;
  const facts = connected.length ? [size, model.window > 0 && `context length ${number(model.window)} tokens`] : [absence];
  return h(
    "section",
    { class: "card model", "aria-label": `${mapped ? "Blocks of" : "Model"} ${model.id}`, "data-key": model.id },
    h(
      "header",
      {},
      h("h2", {}, model.id),
      badge(...MODEL_STATES[model.state]),
      h("span", { class: "hint" }, [model.kind !== "chat" && `${model.kind} model`, ...facts].filter(Boolean).join(" · ")),
    ),
    mapped && blockMap(model, nodes, local, connected.length > 0),
  );
}
