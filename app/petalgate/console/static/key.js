// The dialog that asks for an API key.

import { call, hasKey, setKey } from "./api.js";
import { byId } from "./dom.js";
import { sentence } from "./format.js";

const [dialog, input, problem] = ["key-dialog", "key", "key-error"].map(byId);

export function askForKey() {
  if (dialog.open) return;
  input.value = problem.textContent = "";
  byId("forget-key").hidden = !hasKey();
  byId("key-button").hidden = false;
  dialog.showModal();
}

export function setUpKey(changed) {
  const use = (key) => {
    setKey(key);
    input.value = "";
    dialog.close();
    changed();
  };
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
      problem.textContent = error.status === 401 ? "The gateway does not know this key." : sentence(error.message);
      input.select();
    }
  };
}
