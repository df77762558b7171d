// Values that outlast a reload. The console works without them where storage is full or switched off.

function slot(area, name) {
  return {
    read(fallback) {
      try {
        return JSON.parse(window[area].getItem(`petalgate.${name}`)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    /** Null removes the value. */
    write(value) {
      try {
        if (value === null) window[area].removeItem(`petalgate.${name}`);
        else window[area].setItem(`petalgate.${name}`, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const savedKey = slot("sessionStorage", "key");
// The one conversation of a tab, as earlier versions kept it.
export const savedTurns = slot("sessionStorage", "turns");
export const savedOpen = slot("sessionStorage", "open");
export const savedDrafts = slot("sessionStorage", "drafts");
export const savedOwned = slot("sessionStorage", "owned");
// The settings that were last changed in any tab. A new tab starts with them.
export const savedSettings = slot("localStorage", "settings");
// One value for each, so that two tabs do not overwrite each other's conversations.
export const savedConversation = (id) => slot("localStorage", `conversation.${id}`);

export const conversationIdOf = (storageKey) => storageKey?.match(/^petalgate\.conversation\.(.+)/)?.[1];

export function savedConversationIds() {
  try {
    return Object.keys(localStorage).map(conversationIdOf).filter(Boolean);
  } catch {
    return [];
  }
}

// Not `randomUUID`, which a page over plain HTTP lacks.
export const randomId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("-");
