// Calls to the gateway. Paths are relative, so the console also works under a proxy's prefix.

import { savedKey } from "./storage.js";

const TIMEOUT_MS = 10_000;
// Three of the gateway's keep-alive intervals, as they are by default.
const SILENCE_MS = 45_000;

let key = savedKey.read("");

export const hasKey = () => key !== "";
export const currentKey = () => key;
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function setKey(value) {
  key = value;
  savedKey.write(value);
}

export class ApiError extends Error {
  /** `status` is 0 where no answer came. */
  constructor(message, status = 0, requestId = null) {
    super(message);
    Object.assign(this, { status, requestId });
  }
}

export async function call(method, path, { body, bearer = key, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const headers = {};
  if (bearer) headers.Authorization = `Bearer ${bearer}`;
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { method, headers, signal, cache: "no-store", body: JSON.stringify(body) }).catch(() => {
    throw new ApiError("the gateway cannot be reached");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new ApiError(message ?? `the server answered ${response.status}`, response.status, response.headers.get("X-Request-Id"));
}

export async function json(method, path, options) {
  return (await call(method, path, options)).json().catch(() => {
    throw new ApiError("the gateway's answer was cut short");
  });
}

/** The events of a stream. A connection that falls silent counts as lost. */
export async function* events(method, path, body, signal, bearer = key) {
  const hangUp = new AbortController();
  const watch = () => setTimeout(() => hangUp.abort(), SILENCE_MS);
  let watchdog = watch();
  try {
    const response = await call(method, path, { body, bearer, signal: AbortSignal.any([signal, hangUp.signal]) });
    if (response.status === 204) throw new ApiError("the reply has no more to send", 204);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      clearTimeout(watchdog);
      watchdog = watch();
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  } finally {
    clearTimeout(watchdog);
    hangUp.abort();
  }
}
