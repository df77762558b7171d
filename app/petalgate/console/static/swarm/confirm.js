// The dialog that asks before an action that cannot be undone at once.

import { h } from "../dom.js";

/** Resolves to whether the user agreed. Cancel has the focus, so that a stray Enter does no harm. */
export function confirmAction(verb, subject, warning) {
  const buttons = [h("button", { type: "button", value: "", autofocus: "" }, "Cancel"), h("button", { class: "primary", type: "button", value: "yes" }, verb)];
  const dialog = h(
    "dialog",
    { class: "confirm", "aria-label": `${verb}?` },
    h("form", {}, h("h2", {}, `${verb}?`), h("p", {}, h("b", {}, subject)), h("p", {}, warning), h("div", { class: "tools" }, buttons)),
  );
  // The second click of a double click may land on a button that was not there at the first.
  for (const button of buttons) button.onclick = ({ detail }) => detail < 2 && dialog.close(button.value);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
