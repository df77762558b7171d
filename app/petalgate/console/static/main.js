// Ties the views to the address bar and to the gateway's state.

import { hasKey } from "./api.js";
import { showChat, startChat } from "./chat/chat.js";
import { byId, h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { keyProblem, noteKey, setUpKey } from "./key.js";
import { monitor } from "./monitor.js";
import { showSwarm } from "./swarm/swarm.js";

const VIEWS = { chat: "Chat", swarm: "Swarm", models: "Models", requests: "Requests" };
const PAGE_KEYS = { PageDown: 0.9, PageUp: -0.9 };

const currentView = () => Object.keys(VIEWS).find((view) => location.hash === `#${view}`) ?? "chat";

function focusView() {
  // The keys that scroll act on what has the focus.
  if (currentView() !== "chat") byId(currentView()).focus();
  else if (!matchMedia("(pointer: coarse)").matches) byId("message").focus();
}

function navigate() {
  const current = currentView();
  for (const view of Object.keys(VIEWS)) {
    byId(view).hidden = view !== current;
    document.querySelector(`nav [href="#${view}"]`).ariaCurrent = view === current ? "page" : null;
  }
  document.title = `${VIEWS[current]} · Petalgate`;
  focusView();
  dispatchEvent(new CustomEvent("viewchange", { detail: current }));
}

/** The page itself does not scroll, so these keys would do nothing from the header or the message box. */
function turnPage(event) {
  const { key, target } = event;
  const area = byId(currentView() === "chat" ? "scroller" : currentView());
  if (!PAGE_KEYS[key] || event.ctrlKey || event.shiftKey || area.contains(target) || target.closest("dialog, aside, select")) return;
  if (target.matches("textarea") && target.scrollHeight > target.clientHeight) return;
  event.preventDefault();
  area.scrollBy(0, PAGE_KEYS[key] * area.clientHeight);
}

/** The gateway's state as a label, the label's colour class, and the banner's content. */
function health({ models, status, error, draining = status?.draining }) {
  if (error?.status === 401) {
    const button = h("button", { type: "button", "data-ask-key": "" }, "Change key");
    return ["Key needed", "warn", hasKey() && [keyProblem(error), button]];
  }
  if (error) return ["Offline", "bad", `${sentence(error.message)} Trying again…`];
  if (draining) return ["Shutting down", "warn", "The gateway is shutting down, and takes no new requests."];
  if (!models.length) return ["No workers", "warn", ""];
  const down = models.filter((model) => !model.ready);
  if (!down.length) return ["Ready", "good", ""];
  const reasons = [...new Set(down.map((model) => `${model.problem}.`))].join(" ");
  return down.length < models.length ? ["Degraded", "warn", reasons] : ["Unavailable", "bad", reasons];
}

const refresh = monitor((state) => {
  const [word, tone, reason] = health(state);
  const focused = document.activeElement;
  patch(byId("health"), word);
  byId("health").className = `badge ${tone}`;
  patch(byId("banner"), reason);
  byId("banner").hidden = !reason;
  noteKey(state.error);
  showChat(state);
  showSwarm(state);
  // A button that asked for a key goes once there is one.
  if (!focused.isConnected) focusView();
});

setUpKey(refresh);
addEventListener("hashchange", navigate);
addEventListener("keydown", turnPage);
navigate();
showSwarm({});
startChat(refresh);
