// A plain script in the head, so that the chosen theme is there at the first paint.
{
  const root = document.documentElement;
  const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  try {
    root.dataset.theme = localStorage.getItem("petalgate.theme") ?? "";
  } catch {
    // Storage is switched off, so the system's theme applies.
  }
  addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const next = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
    // Choosing the system's theme clears the preference, so the page follows the system again.
    root.dataset.theme = next === system() ? "" : next;
    localStorage.setItem("petalgate.theme", root.dataset.theme);
  });
}
