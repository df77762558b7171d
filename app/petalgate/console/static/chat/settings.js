// The model, system prompt and sampling values of the next request.

import { byId } from "../dom.js";
import { savedSettings } from "../storage.js";

const [form, select] = ["settings", "model"].map(byId);
const fields = [...form.elements].filter((field) => field.name);
const saved = savedSettings.read({});

for (const field of fields) field.value = saved[field.name] ?? "";
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  saved[target.name || "model"] = target.value;
  savedSettings.write(saved);
};
select.append(new Option("None yet", ""));

export const chosenModel = () => select.value;

export function offerModels(ids) {
  if (!ids.length || ids.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const wanted = saved.model ?? select.value;
  // The end of an id tells models apart, and a narrow field would cut it off.
  const label = (id) => id.replace(/^(.+)\/([^/]+)$/, "$2 ($1)");
  select.replaceChildren(...ids.map((id) => new Option(label(id), id, false, id === wanted)));
}

/** Null if a field is wrong, which is then pointed out. */
export function readSettings() {
  if (!form.checkValidity()) {
    if (!form.offsetHeight) byId("settings-panel").showPopover();
    form.reportValidity();
    return null;
  }
  const numbers = fields.filter((field) => field.type === "number" && field.value !== "");
  return {
    model: select.value || undefined,
    system: form.elements.system.value.trim(),
    sampling: Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
  };
}
