// The flame graph, with zoom and search. Each block comes before the blocks that it calls.

class Flame {
  static ROW = 20;
  static NARROWEST = 0.0008;

  constructor({ blocks, names, width, differential }) {
    const unpack = ([name, owner, [depth, left, width], times]) => ({ name: names[name], owner, depth, left, width, times });
    Object.assign(this, { blocks: blocks.map(unpack), differential, all: { depth: -1, left: 0, width } });
    byId("flame-reset").onclick = () => this.zoom(this.all);
    byId("flame-search").oninput = () => this.draw();
    this.zoom(this.all);
  }

  zoom(focus) {
    this.focus = focus;
    this.draw();
  }

  draw() {
    const wanted = byId("flame-search").value.toLowerCase();
    const matches = (block) => wanted !== "" && block.name.toLowerCase().includes(wanted);
    const { focus } = this;
    const shown = this.blocks.filter((block) => {
      const shared = Math.min(block.left + block.width, focus.left + focus.width) - Math.max(block.left, focus.left);
      return shared > Math.max(focus.width * Flame.NARROWEST, 1);
    });
    const graph = byId("flame");
    graph.replaceChildren();
    for (const block of shown) graph.append(this.frame(block, matches(block)));
    graph.style.height = `${Flame.ROW * (1 + shown.reduce((most, block) => Math.max(most, block.depth), 0))}px`;
    graph.classList.toggle("searching", wanted !== "");
    byId("flame-matches").textContent = wanted && this.found(matches);
  }

  // A match inside another is not counted again.
  found(matches) {
    let [width, outer] = [0, null];
    for (const block of this.blocks) {
      if (outer && block.depth <= outer.depth) outer = null;
      if (!outer && matches(block)) [width, outer] = [width + block.width, block];
    }
    return this.blocks.some(matches) ? `matches cover ${percent(width / this.all.width)}` : "no match";
  }

  frame(block, isMatch) {
    const { focus } = this;
    const width = Math.min(block.width / focus.width, 1);
    const { tone, strength, tip } = this.differential ? this.asChange(block) : this.asTime(block);
    const frame = element("div", tone, width > 0.02 ? block.name : "");
    frame.classList.toggle("match", isMatch);
    frame.classList.toggle("outer", block.depth < focus.depth);
    frame.style.left = `${(100 * Math.max(block.left - focus.left, 0)) / focus.width}%`;
    frame.style.width = `${100 * width}%`;
    frame.style.top = `${block.depth * Flame.ROW}px`;
    frame.style.setProperty("--strength", `${strength}%`);
    frame.dataset.tip = `${block.name}\n${tip}`;
    frame.onclick = () => this.zoom(block === focus ? this.all : block);
    return frame;
  }

  asTime({ owner, depth, width, times: [time] }) {
    const strength = depth === 0 ? 100 : 55 + 15 * (depth % 2);
    return { tone: owner, strength, tip: `${duration(time)}, ${percent(width / this.all.width)}` };
  }

  asChange({ times: [before, after] }) {
    const change = (after - before) / (Math.max(before, after) || 1);
    const tip = `${duration(before)} before, ${duration(after)} after`;
    if (Math.abs(change) < 0.02) return { tone: "unknown", strength: 35, tip };
    return { tone: change > 0 ? "stalled" : "compute", strength: 100 * Math.sqrt(Math.abs(change)), tip };
  }
}

if (byId("flame-data")) new Flame(JSON.parse(byId("flame-data").textContent));
