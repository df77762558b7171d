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
    write(value) {
      try {
        window[area].setItem(`petalgate.${name}`, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const savedKey = slot("sessionStorage", "key");
export const savedTurns = slot("sessionStorage", "turns");
export const savedSettings = slot("localStorage", "settings");
