// The form of a conversation's system prompt and sampling values.

import { byId } from "../dom.js";

const form = byId("settings");
const fields = [...form.elements].filter((field) => field.name);

form.onsubmit = (event) => event.preventDefault();

export function showSettings(values) {
  for (const field of fields) if (field.value !== (values[field.name] ?? "")) field.value = values[field.name] ?? "";
}

export function onSetting(changed) {
  form.oninput = ({ target }) => changed(target.name, target.value);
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
    system: form.elements.system.value.trim(),
    sampling: Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
  };
}
