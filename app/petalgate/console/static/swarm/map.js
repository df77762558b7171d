// A model's blocks, with each node's span on them.

import { codeBlock, h } from "../dom.js";
import { count, duration, number, shortId, span } from "../format.js";

const MAX_TICKS = 8;
const SLOW_FACTOR = 2;

const placed = ([start, end]) => `--start: ${start}; --end: ${end}`;
const row = (label, ...content) => h("div", { class: "map-row" }, h("div", { class: "label" }, label), h("div", { class: "track" }, content));

export const nodeName = (node) => h("span", { class: "name", title: node.address || node.peer_id }, h("b", {}, shortId(node)), node.host);

function coverage(model, spans) {
  return Array.from({ length: model.num_blocks }, (_, block) => {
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

function isSlow(node, nodes) {
  const perBlock = ({ step_seconds, blocks: [start, end] }) => step_seconds / (end - start);
  const others = nodes.filter((other) => other !== node && other.step_seconds && !other.lostAt).map(perBlock);
  const median = others.sort((a, b) => a - b)[others.length >> 1];
  return perBlock(node) > SLOW_FACTOR * median;
}

function nodeBar(node, nodes) {
  if (node.lostAt) return bar("lost", node.blocks, "lost");
  if (node.draining) return bar("draining", node.blocks, "draining");
  if (!node.step_seconds) return bar(node.active ? "busy" : "", node.blocks);
  const slow = isSlow(node, nodes);
  const detail = [" a step", slow && "slow", node.active && `${node.active} active`].filter(Boolean).join(" · ");
  return bar(`${node.active ? "busy" : ""} ${slow ? "slow" : ""}`, node.blocks, duration(node.step_seconds), detail);
}

// Else a line could break between the dashes of a flag and its name.
const words = (command) => command.split(/( )/).map((word) => (word === " " ? word : h("span", {}, word)));

/** `nodes` includes those that were lost a moment ago. */
export function blockMap(model, nodes, workers) {
  const whole = [0, model.num_blocks];
  const local = workers.filter((worker) => worker.local && worker.state === "ready");
  const spans = [...nodes.filter((node) => !node.lostAt).map((node) => node.blocks), ...local.map(() => whole)];
  const legend = Object.entries({ held: "One holder", spare: "Two or more", missing: "None" });
  return h(
    "section",
    { class: "card model", "aria-label": `Blocks of ${model.id}` },
    h(
      "header",
      {},
      h("h2", {}, model.id),
      h("span", { class: `badge ${model.ready ? "good" : "bad"}` }, model.ready ? "Serving" : "Unavailable"),
      h("span", { class: "hint" }, count(model.num_blocks, "block"), model.window > 0 && ` · context length ${number(model.window)} tokens`),
    ),
    h(
      "div",
      { class: "map", style: `--blocks: ${model.num_blocks}` },
      h("div", { class: "map-row axis", "aria-hidden": "true" }, h("div", { class: "label" }), h("div", { class: "track" }, axis(model.num_blocks))),
      row("Coverage", h("div", { class: "cells" }, coverage(model, spans))),
      nodes.map((node) => row(nodeName(node), nodeBar(node, nodes))),
      local.map((worker) => row(h("span", { class: "name", title: worker.address }, h("b", {}, "worker"), worker.id), bar("", whole, "held by the worker itself"))),
      model.gaps.length > 0 && row(h("b", { class: "error" }, "Missing"), model.gaps.map((gap) => bar("gap", gap.blocks, "no node"))),
    ),
    h("p", { class: "legend hint" }, legend.map(([kind, text]) => h("span", {}, h("i", { class: kind }), text))),
    model.gaps.map((gap) => codeBlock(`To fill blocks ${span(gap.blocks)}, run`, h("code", { class: "command" }, words(gap.command)))),
  );
}
