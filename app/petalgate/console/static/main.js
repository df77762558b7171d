// Ties the views to the address bar and to the gateway's state.

import { resumeChat, showModels } from "./chat/chat.js";
import { byId, patch } from "./dom.js";
import { sentence } from "./format.js";
import { askForKey, setUpKey } from "./key.js";
import { monitor } from "./monitor.js";
import { showSwarm } from "./swarm/swarm.js";

const VIEWS = { chat: "Chat", swarm: "Swarm", models: "Models", requests: "Requests" };

function navigate() {
  const current = Object.keys(VIEWS).find((view) => location.hash === `#${view}`) ?? "chat";
  for (const view of Object.keys(VIEWS)) {
    byId(view).hidden = view !== current;
    document.querySelector(`nav [href="#${view}"]`).ariaCurrent = view === current ? "page" : null;
  }
  document.title = `${VIEWS[current]} · Petalgate`;
  // The keys that scroll act on what has the focus.
  if (current !== "chat") byId(current).focus();
  else if (matchMedia("(pointer: fine)").matches) byId("message").focus();
  dispatchEvent(new CustomEvent("viewchange", { detail: current }));
}

/** The gateway's state as a label, the label's colour class, and the banner's text. */
function health({ models, error }) {
  if (error?.status === 401) return ["Key needed", "warn", ""];
  if (error) return ["Offline", "bad", `${sentence(error.message)} Trying again…`];
  if (!models.length) return ["No workers", "warn", ""];
  const down = models.filter((model) => !model.ready);
  if (!down.length) return ["Ready", "good", ""];
  const reasons = [...new Set(down.map((model) => `${model.problem}.`))].join(" ");
  return down.length < models.length ? ["Degraded", "warn", reasons] : ["Unavailable", "bad", reasons];
}

const refresh = monitor((state) => {
  const [word, tone, reason] = health(state);
  patch(byId("health"), word);
  byId("health").className = `badge ${tone}`;
  patch(byId("banner"), reason);
  byId("banner").hidden = !reason;
  showModels(state);
  showSwarm(state);
  if (state.error?.status === 401) askForKey();
});

setUpKey(refresh);
addEventListener("hashchange", navigate);
navigate();
showSwarm({});
resumeChat();
