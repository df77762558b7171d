// Rates and latencies of the last two minutes, from the gateway's running totals.

import { h } from "../dom.js";
import { NONE, duration, number } from "../format.js";

const WINDOW_SECONDS = 120;
// Over a shorter interval, a few slow streams would look like spikes.
const SMOOTHING_SECONDS = 5;
// A chart's line breaks where the gateway took no samples for this long.
const MAX_HOLE_SECONDS = 10;
const [WIDTH, HEIGHT] = [240, 60];

const mean = (sum, events) => (events ? sum / events : null);
const CHARTS = [
  { title: "Tokens per second", format: number, floor: 10, value: (gain) => gain("completion_tokens") / gain("time") },
  { title: "Requests queued", format: number, floor: 2, value: (_, now) => now.queued },
  { title: "Time to first token", format: duration, floor: 0.01, value: (gain) => mean(gain("first_token_seconds"), gain("first_tokens")) },
  { title: "Time between tokens", format: duration, floor: 0.01, value: (gain) => mean(gain("token_gap_seconds"), gain("token_gaps")) },
];

let samples = [];
let startedAt;

function add({ time, queued, totals }) {
  const now = { time, queued, ...totals };
  if (time <= samples.at(-1)?.time) samples = [];
  const before = samples.find((sample) => time - sample.time <= SMOOTHING_SECONDS + 0.5) ?? samples.at(-1);
  const joined = before && time - before.time <= MAX_HOLE_SECONDS;
  now.values = joined ? CHARTS.map((chart) => chart.value((name) => now[name] - before[name], now)) : null;
  samples = [...samples.filter((sample) => time - sample.time <= WINDOW_SECONDS), now];
}

export function record(status) {
  if (status.history.length || status.started_at !== startedAt) samples = [];
  startedAt = status.started_at;
  [...status.history, status].forEach(add);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 5, 10].find((factor) => factor * unit >= value * 0.999);
}

function chart({ title, format, floor }, index) {
  const points = samples.map(({ time, values }) => ({ age: samples.at(-1).time - time, value: values?.[index] ?? null }));
  const top = roundUp(Math.max(floor, ...points.map(({ value }) => value)));
  const runs = [[]];
  for (const { age, value } of points) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([(WIDTH * (1 - age / WINDOW_SECONDS)).toFixed(1), (HEIGHT * (1 - value / top)).toFixed(1)]);
  }
  const drawn = runs.filter((run) => run.length);
  // The closing "h0" makes a lone point a dot.
  const line = drawn.map((run) => `M${run.join("L")}h0`).join("");
  const area = drawn.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`).join("");
  const latest = points.findLast(({ value }) => value !== null);
  const empty = samples.at(-1).first_tokens ? "none in the last two minutes" : "none since the gateway started";
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, title),
    h("p", { class: latest?.age ? "value past" : "value" }, latest ? format(latest.value) : NONE),
    h("span", { class: "scale" }, latest ? format(top) : empty),
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      [0, HEIGHT].map((y) => h("line", { x1: 0, x2: WIDTH, y1: y, y2: y })),
      h("path", { class: "area", d: area }),
      h("path", { class: "line", d: line }),
    ),
    h("p", { class: "scale times" }, h("span", {}, "2 min ago"), h("span", {}, "now")),
  );
}

export const charts = () => h("section", { class: "charts", "aria-label": "Load", "data-key": "charts" }, CHARTS.map(chart));
