// The dialog that asks for an API key.

import { call, currentKey, hasKey, setKey } from "./api.js";
import { byId } from "./dom.js";
import { sentence } from "./format.js";

const [dialog, input, problem] = ["key-dialog", "key", "key-error"].map(byId);

// Why the gateway last refused this tab's key, if it did.
let refusal = null;
let untouched = true;

/** A 401 in the console's words. The API's own are about headers. */
export function keyProblem(error, key = currentKey()) {
  if (!key) return "This gateway needs an API key.";
  return /revoked/.test(error.message) ? "This key has been revoked." : "The gateway does not know this key.";
}

export function askForKey() {
  if (dialog.open) return;
  input.value = "";
  problem.textContent = refusal && hasKey() ? keyProblem(refusal) : "";
  byId("forget-key").hidden = !hasKey();
  byId("key-button").hidden = false;
  dialog.showModal();
}

/** Takes the outcome of each poll. The dialog opens unasked only on a page that is new, so it takes no keystrokes. */
export function noteKey(error) {
  refusal = error?.status === 401 ? error : null;
  if (refusal) byId("key-button").hidden = false;
  if (refusal && untouched) askForKey();
  untouched = false;
}

/** True if the gateway is known to refuse the key. The dialog is then open. */
export function keyMissing() {
  if (refusal) askForKey();
  return Boolean(refusal);
}

export function setUpKey(changed) {
  const use = (key) => {
    setKey(key);
    refusal = null;
    dialog.close();
  };
  // Also after Cancel: polling stops at a refusal, and the gateway may have changed since.
  dialog.onclose = () => {
    if (!dialog.open) input.value = "";
    changed();
  };
  byId("chat").addEventListener("input", () => (untouched = false));
  byId("key-button").hidden = !hasKey();
  byId("cancel-key").onclick = () => dialog.close();
  byId("forget-key").onclick = () => use("");
  addEventListener("click", ({ target }) => target.closest("#key-button, [data-ask-key]") && askForKey());
  byId("key-form").onsubmit = async (event) => {
    event.preventDefault();
    const key = input.value.trim();
    try {
      if (!/^[!-~]+$/.test(key)) throw new Error("a key has only ASCII characters, and no spaces");
      await call("GET", "v1/models", { bearer: key });
      use(key);
    } catch (error) {
      problem.textContent = error.status === 401 ? keyProblem(error, key) : sentence(error.message);
      input.select();
    }
  };
}
