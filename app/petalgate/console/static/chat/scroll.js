// The conversation follows a growing reply until the reader scrolls up.

import { byId } from "../dom.js";

const NEAR_END_PIXELS = 48;

const [scroller, turns] = ["scroller", "turns"].map(byId);
let atEnd = true;
let lastTop = 0;

const follow = () => scroller.scrollTo(0, turns.firstChild ? scroller.scrollHeight : 0);

export function scrollToEnd() {
  atEnd = true;
  follow();
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const below = scrollHeight - scrollTop - clientHeight;
  atEnd = scrollTop < lastTop ? below < 2 : atEnd || below < NEAR_END_PIXELS;
  lastTop = scrollTop;
};
new ResizeObserver(() => atEnd && follow()).observe(turns);
