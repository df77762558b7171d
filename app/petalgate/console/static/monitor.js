// Polls the gateway's status, for as long as the tab is in view.

import { json } from "./api.js";

const ADMIN_PERIOD_MS = 1000;
const PLAIN_PERIOD_MS = 5000;
// After a longer pause, the gateway's own samples fill the hole in the charts.
const CATCH_UP_MS = 3000;

/**
 * Calls `show` with { models, status?, error? }, where `status` needs an admin key.
 * Returns a function that starts afresh, for when the key has changed.
 */
export function monitor(show) {
  let round = 0;
  let admin = true;
  let timer;
  let sampledAt = 0;

  async function look() {
    if (admin) {
      try {
        const status = await json("GET", `admin/status${Date.now() - sampledAt > CATCH_UP_MS ? "?history=true" : ""}`);
        // A model that was unloaded on purpose is no fault of the gateway's.
        return { models: status.models.filter((model) => model.state !== "stopped"), status };
      } catch (error) {
        if (error.status !== 403) throw error;
      }
    }
    const { data } = await json("GET", "v1/models");
    const problem = await json("GET", "readyz").then(() => "", (error) => error.message);
    return { models: data.map(({ id, max_model_len }) => ({ id, window: max_model_len, ready: !problem, problem })) };
  }

  async function poll() {
    clearTimeout(timer);
    const mine = ++round;
    const state = await look().catch((error) => ({ models: [], error }));
    if (mine !== round) return;
    if (!state.error) admin = Boolean(state.status);
    sampledAt = state.status ? Date.now() : 0;
    // Without a good key, asking again would only fill the gateway's log.
    if (!document.hidden && state.error?.status !== 401) timer = setTimeout(poll, admin ? ADMIN_PERIOD_MS : PLAIN_PERIOD_MS);
    show(state);
  }

  document.addEventListener("visibilitychange", () => document.hidden || poll());
  poll();
  return () => {
    admin = true;
    poll();
  };
}
