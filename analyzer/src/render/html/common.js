// What the timeline and the flame graph share. Names reach the page as text only, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function duration(ns, digits = 3) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return ns === 0 ? "0" : `${Number((ns / size).toPrecision(digits))} ${unit}`;
}

function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

// Whatever has a `data-tip` shows it beside the pointer.
document.addEventListener("pointermove", (event) => {
  const tip = byId("tip");
  const text = event.target.closest?.("[data-tip]")?.dataset.tip;
  tip.hidden = !text;
  if (text) {
    tip.textContent = text;
    tip.style.left = "0";
    const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 8);
    const below = event.clientY + 18;
    tip.style.left = `${Math.max(left, 0)}px`;
    tip.style.top = `${below + tip.offsetHeight > innerHeight ? event.clientY - tip.offsetHeight - 8 : below}px`;
  }
});
document.addEventListener("scroll", () => (byId("tip").hidden = true), true);
