// The Models view: what each model takes on each machine, and loading, unloading and removing it.

import { call } from "../api.js";
import { h } from "../dom.js";
import { NONE, bytes, count, number, percent, span } from "../format.js";
import { AdminView } from "./admin-view.js";
import { confirmAction } from "./confirm.js";
import { patchKeyed } from "./keyed.js";
import { badge, gauge, notice, table } from "./parts.js";

// For each state: its colour, and what can be done in it.
const STATES = {
  pulling: ["warn", ["cancel"]],
  loading: ["warn", ["cancel"]],
  ready: ["good", ["unload"]],
  incomplete: ["bad", ["unload"]],
  unloading: ["warn", []],
  removing: ["warn", []],
  idle: ["", ["load", "unload"]],
  unloaded: ["", ["load", "remove"]],
  failed: ["bad", ["load", "dismiss", "remove"]],
};
const post = (body) => call("POST", "admin/models?wait=false", { body });
const remove = (id, query = "") => call("DELETE", `admin/models/${encodeURIComponent(id)}?wait=false${query}`);
const ACTIONS = {
  load: { label: "Load", send: ({ id }) => post({ model: id }) },
  cancel: { label: "Stop", send: ({ id }) => remove(id), warning: "Its download or load ends on every machine." },
  unload: { label: "Unload", send: ({ id }) => remove(id), warning: "Running streams finish, and new requests for it are refused. Its files stay." },
  dismiss: { label: "Dismiss", send: ({ id }) => remove(id), warning: "The failure is forgotten, and whatever still runs of it is stopped." },
  remove: { label: "Remove files", send: ({ id }) => remove(id, "&files=true"), warning: "The files that Petalgate fetched for it are deleted on every machine. Your own files stay." },
};

const field = (label, attributes) => h("label", {}, label, h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes }));
const formRefusal = h("div", { role: "alert" });
const form = h(
  "form",
  { class: "card load", "aria-label": "Add a model" },
  h("h2", {}, "Add a model"),
  field("Model id, folder or GGUF file", { name: "model", required: "", pattern: ".*\\S.*", placeholder: "HuggingFaceTB/SmolLM2-135M-Instruct" }),
  field("Short name", { name: "alias", maxlength: 100, pattern: " *[\\p{L}\\p{N}_][\\p{L}\\p{N}_.:\\/\\-]* *", title: "Letters, digits and _ . : / -", placeholder: "none" }),
  field("Idle time, minutes", { name: "minutes", type: "number", min: 0, step: "any", placeholder: "default", title: "It unloads after this long without a request; 0 for never" }),
  h(
    "div",
    { class: "tools" },
    h("button", { class: "primary", type: "submit", value: "load" }, "Load"),
    h("button", { type: "submit", value: "pull", title: "Download its files, and do not load it" }, "Pull only"),
  ),
  formRefusal,
);
const unmanaged = h("p", { class: "card hint" }, "This gateway's workers were started by hand, so models can only be listed here. Under ", h("code", {}, "petalgate up"), " they can be loaded and unloaded too.");
const list = h("div", { class: "stack" });

let latest = null;
let sending = false;
// The last action on a listed model that was refused, as { id, message }.
let refused = null;

const refusal = (text) => text && h("pre", { class: "refusal" }, text);
const size = (value) => (value ? bytes(value) : NONE);
const idleTime = (seconds) => (seconds < 60 ? `${number(seconds)} s` : count(seconds / 60, "minute"));

function download({ downloaded_bytes: done, download_bytes: total }) {
  if (!total) return NONE;
  if (done >= total) return "complete";
  const meter = { class: "meter", role: "progressbar", "aria-label": "Download", "aria-valuenow": Math.floor((100 * done) / total) };
  return h("span", meter, gauge(done / total), `${bytes(done)} of ${bytes(total)} (${percent(done / total)})`);
}

const MACHINE_COLUMNS = {
  Machine: (machine) => h("span", { class: "name", title: machine.id }, h("b", {}, machine.id.slice(0, 6)), machine.host),
  State: (machine) => machine.state,
  Blocks: (machine) => machine.blocks.map(span).join(", ") || NONE,
  Memory: (machine) => size(machine.memory_bytes),
  Disk: ({ disk_bytes, fetched_bytes }) => [size(disk_bytes), fetched_bytes < disk_bytes && h("small", {}, fetched_bytes ? `${bytes(fetched_bytes)} fetched` : "your own files")],
  Download: download,
};

function modelCard(model) {
  const [tone, actions] = STATES[model.state] ?? ["", []];
  const facts = [
    model.kind && `${model.kind} model`,
    model.aliases.length > 0 && `short name${model.aliases.length > 1 ? "s" : ""} ${model.aliases.join(", ")}`,
    model.context_length > 0 && `context length ${number(model.context_length)} tokens`,
    model.state === "idle" ? "loads again at its next request" : model.idle_timeout > 0 && `unloads after ${idleTime(model.idle_timeout)} idle`,
  ];
  const onMachines = model.machines.filter(({ problem }) => problem && !model.problem.includes(problem)).map(({ host, problem }) => `${host}: ${problem}`);
  const problems = new Set([model.problem, ...onMachines, refused?.id === model.id && refused.message]);
  const offered = actions.filter((action) => latest.managed && (action !== "remove" || model.machines.some((machine) => machine.fetched_bytes)));
  const button = (action) => h("button", { type: "button", "data-action": action, "data-key": action }, ACTIONS[action].label);
  return h(
    "section",
    { class: "card model", "aria-label": model.id, "data-key": model.id, tabindex: -1 },
    h("header", {}, h("h2", {}, model.id), badge(model.state, tone), h("div", { class: "tools" }, offered.map(button)), h("p", { class: "hint" }, facts.filter(Boolean).join(" · "))),
    h("div", { role: "alert" }, [...problems].map(refusal)),
    model.machines.length > 0 && table(MACHINE_COLUMNS, model.machines, (machine) => machine.id),
  );
}

function draw(answer) {
  latest = answer;
  if (!answer) return patchKeyed(list);
  [form.hidden, unmanaged.hidden] = [!answer.managed, answer.managed];
  patchKeyed(list, answer.data.length ? answer.data.map(modelCard) : notice("No models"));
}

/** Sends one request at a time. Returns the text of its refusal, "" if it was accepted, or null if it was not sent. */
async function attempt(send) {
  if (sending) return null;
  sending = true;
  const message = await send().then(() => "", (error) => error.message);
  sending = false;
  modelsView.refresh();
  return message;
}

// The fields keep their text, since a load that was accepted can still fail and need another try.
form.onsubmit = async (event) => {
  event.preventDefault();
  const { model, alias, minutes } = Object.fromEntries(new FormData(form));
  const body = { model: model.trim(), alias: alias.trim() || undefined, idle_timeout: minutes ? minutes * 60 : undefined, action: event.submitter?.value ?? "load" };
  patchKeyed(formRefusal);
  patchKeyed(formRefusal, refusal(await attempt(() => post(body))));
};

list.onclick = async ({ target }) => {
  const action = ACTIONS[target.dataset.action];
  if (!action) return;
  const section = target.closest(".model");
  const model = latest.data.find(({ id }) => id === section.dataset.key);
  if (action.warning && !(await confirmAction(action.label, model.id, action.warning))) return;
  // The button goes when the model's state changes.
  section.focus({ preventScroll: true });
  const message = await attempt(() => action.send(model));
  refused = message ? { id: model.id, message } : null;
  draw(latest);
};

export const modelsView = new AdminView({
  name: "models",
  path: "admin/models",
  reason: "It loads and unloads models for everyone.",
  draw,
  content: [form, unmanaged, list],
});
