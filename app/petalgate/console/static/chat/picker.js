// The model picker. It lists the chat models that the gateway has now.

import { json } from "../api.js";
import { byId } from "../dom.js";

// The list is read again when the gateway's status shows a change, and this often for what it does not show.
const STALE_MS = 15_000;

const select = byId("model");
let models = null;
let shown = "";
let readAt = 0;
let readFor = null;

// The end of an id tells models apart, and a narrow field would cut it off.
const label = (id) => id.replace(/^(.+)\/([^/]+)$/, "$2 ($1)");

/** The chosen entry of /v1/models, if the gateway has it. */
export const chosenEntry = () => models?.find(({ id }) => id === select.value);
export const chosenModel = () => select.value || undefined;

export function onPick(changed) {
  select.onchange = () => changed("model", select.value);
}

/** A conversation that has begun stays with its model, also while that is away. */
export function showPicker({ settings: { model }, turns }) {
  const options = (models ?? []).map(({ id, root = id }) => [root === id ? label(id) : `${id} (${root.split("/").at(-1)})`, id]);
  const listed = options.some(([, id]) => id === model);
  const kept = Boolean(model) && !listed && (turns.length > 0 || !models);
  if (kept) options.unshift([models ? `Unavailable: ${label(model)}` : label(model), model]);
  if (!options.length) options.push(["No model yet", ""]);
  // Any change closes the list if it is open.
  if (shown !== (shown = JSON.stringify(options))) select.replaceChildren(...options.map((option) => new Option(...option)));
  const value = listed || kept ? model : options[0][1];
  if (select.value !== value) select.value = value;
  select.classList.toggle("gone", kept && Boolean(models));
}

/** Takes the state of each poll. */
export async function readModels(state) {
  const summary = JSON.stringify(state.models.map(({ id, ready }) => [id, ready]));
  if (state.error) readFor = null;
  if (state.error || (summary === readFor && (byId("chat").hidden || Date.now() - readAt < STALE_MS))) return;
  const mine = (readAt = Date.now());
  readFor = summary;
  const answer = await json("GET", "v1/models").catch(() => null);
  if (mine !== readAt) return;
  if (answer) models = answer.data.filter(({ kind }) => (kind ?? "chat") === "chat");
  else readFor = null;
}

// Another view may have loaded a model, or given one a short name.
addEventListener("viewchange", () => (readFor = null));
