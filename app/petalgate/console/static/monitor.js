// Polls the gateway's status, for as long as the tab is in view.

import { json } from "./api.js";

const ADMIN_PERIOD_MS = 1000;
const PLAIN_PERIOD_MS = 5000;

/**
 * Calls `show` with { models, status?, error? }, where `status` needs an admin key.
 * Returns a function that starts afresh, for when the key has changed.
 */
export function monitor(show) {
  let round = 0;
  let admin = true;
  let timer;

  async function look() {
    if (admin) {
      try {
        const status = await json("GET", "admin/status");
        return { models: status.models, status };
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
