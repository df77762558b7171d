// The responses that this tab has on the gateway: the key of each, and their deletion, which goes on after a reload.

import { call, currentKey, json, sleep } from "../api.js";
import { savedOwned } from "../storage.js";

export const MAX_ATTEMPTS = 60;
export const PASSING = [0, 429, 502, 503, 504];
const MAX_PAUSE_MS = 5000;
// A request that was stopped on its way may still arrive. This many looks take about 20 s.
const LATE_LOOKS = 8;

/** By tag: { key }, and with { id, stopped } once it is to be deleted. Keys stay out of localStorage. */
const owned = savedOwned.read({});

export const pause = (attempt) => sleep(Math.min(125 * 2 ** attempt, MAX_PAUSE_MS));
export const findResponses = async (tag, bearer) => (await json("POST", "console/responses", { body: { tag }, bearer })).ids;
/** The key that began the reply, or undefined if another tab did. */
export const ownerKey = ({ tag }) => owned[tag]?.key;

export function own({ tag }) {
  owned[tag] = { key: currentKey() };
  savedOwned.write(owned);
}

/** Ends and deletes the reply's response. A request that was `refused` made none. */
export function release({ tag, id, status }, key, refused) {
  owned[tag] = { key, id, stopped: status === "cancelled" };
  savedOwned.write(owned);
  remove(tag, refused ? 1 : LATE_LOOKS);
}

/** For a page that has just loaded: deletes what the page before it left behind. */
export function releaseAllBut(running) {
  for (const tag of Object.keys(owned)) if (!running.some((reply) => reply.tag === tag)) remove(tag, LATE_LOOKS);
}

async function remove(tag, looks) {
  const { key: bearer, id, stopped } = owned[tag];
  for (let attempt = 0; attempt < MAX_ATTEMPTS && looks; await pause(++attempt)) {
    try {
      if (id && stopped) await call("POST", `v1/responses/${id}/cancel`, { bearer }).catch(() => {});
      if (id) await call("DELETE", `v1/responses/${id}`, { bearer });
      // There is a second if a request that was sent again had arrived after all.
      const others = await findResponses(tag, bearer);
      for (const other of others) await call("DELETE", `v1/responses/${other}`, { bearer });
      if (id || others.length) break;
      looks--;
    } catch (error) {
      if (!PASSING.includes(error.status)) break;
    }
  }
  delete owned[tag];
  savedOwned.write(owned);
}
