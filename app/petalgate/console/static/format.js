// Numbers and names, as people read them.

export const NONE = "–";

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const span = ([start, end]) => `${start}:${end}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace(/[^.!?…]$/, "$&.");
export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const dateTime = (unixSeconds) => `${new Date(unixSeconds * 1000).toLocaleDateString("en", { month: "short", day: "numeric" })}, ${clock(unixSeconds)}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
// Peer ids share their prefix, so the end tells them apart.
export const shortId = (node) => node.peer_id.slice(-6);

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds >= 1) return `${number(seconds)} s`;
  return `${number(seconds < 0.01 ? seconds * 1000 : Math.round(seconds * 1000))} ms`;
}
