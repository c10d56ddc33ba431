// The zoomable timeline. A slice is [start, length, name, colour, further events merged into it].

class Timeline {
  static ROW = 18;
  static TITLE = 24;
  static LANE_GAP = 3;
  static SHORTEST_VIEW = 200;

  constructor({ views, names }) {
    Object.assign(this, { views, names, canvas: byId("timeline").querySelector("canvas") });
    const choice = byId("timeline-step");
    choice.onchange = () => this.choose(choice.selectedIndex);
    byId("timeline-in").onclick = () => this.zoom(0.5, 0.5);
    byId("timeline-out").onclick = () => this.zoom(2, 0.5);
    byId("timeline-reset").onclick = () => this.show(0, this.view.length);
    this.followPointer();
    this.choose(choice.selectedIndex);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    for (const query of ["(prefers-color-scheme: dark)", "print"]) {
      matchMedia(query).addEventListener("change", () => this.draw());
    }
  }

  choose(index) {
    this.view = this.views[index];
    this.rows = [];
    const labels = [];
    let top = 0;
    const label = (className, text, height) => {
      labels.push(element("div", className, text));
      labels.at(-1).style.height = `${height}px`;
      top += height;
    };
    for (const group of this.view.groups) {
      label("group", this.names[group.name], Timeline.TITLE);
      for (const { name, rows } of group.tracks) {
        rows.forEach((slices, row) => this.rows.push({ slices, top: top + row * Timeline.ROW }));
        label("", name, rows.length * Timeline.ROW + Timeline.LANE_GAP);
      }
    }
    this.height = top;
    this.canvas.style.height = `${top}px`;
    byId("timeline-tracks").replaceChildren(...labels);
    byId("timeline-note").textContent = this.view.note;
    this.show(0, this.view.length);
  }

  show(start, length) {
    this.length = Math.min(Math.max(length, Timeline.SHORTEST_VIEW), this.view.length);
    this.start = Math.min(Math.max(start, 0), this.view.length - this.length);
    byId("timeline-range").textContent = `showing ${duration(this.length)} of ${duration(this.view.length)}`;
    this.draw();
  }

  // The instant at `anchor`, a share of the width, stays in place.
  zoom(factor, anchor) {
    const length = Math.max(this.length * factor, Timeline.SHORTEST_VIEW);
    this.show(this.start + (this.length - length) * anchor, length);
  }

  followPointer() {
    const { canvas } = this;
    let grip = null;
    canvas.onpointerdown = (event) => {
      grip = { x: event.clientX, start: this.start, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (grip && (grip.hasMoved ||= Math.abs(event.clientX - grip.x) > 3)) {
        this.show(grip.start - ((event.clientX - grip.x) / canvas.clientWidth) * this.length, this.length);
      }
      const slice = this.sliceAt(event);
      canvas.dataset.tip = slice ? this.describe(slice) : "";
    };
    canvas.onpointerup = (event) => {
      const slice = grip && !grip.hasMoved && this.sliceAt(event);
      if (slice) this.show(slice[0] - slice[1] / 10, slice[1] * 1.2);
      grip = null;
    };
    canvas.onpointercancel = () => (grip = null);
    canvas.onwheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 100), event.offsetX / canvas.clientWidth);
    };
  }

  sliceAt({ offsetX, offsetY }) {
    const row = this.rows.find(({ top }) => top <= offsetY && offsetY < top + Timeline.ROW);
    const pixel = this.length / this.canvas.clientWidth;
    const at = this.start + offsetX * pixel;
    const near = (reach) => row?.slices.find(([start, length]) => start - reach <= at && at <= start + length + reach);
    return near(0) ?? near(2 * pixel);
  }

  describe([start, length, name, , more]) {
    return `${this.names[name]}${more ? `\nand ${more} more` : ""}\n${duration(length)}, from ${duration(start, 6)}`;
  }

  draw() {
    const { canvas } = this;
    const width = canvas.clientWidth;
    const density = Math.max(devicePixelRatio, 2);
    [canvas.width, canvas.height] = [width * density, this.height * density];
    const pen = canvas.getContext("2d");
    pen.scale(density, density);
    const style = getComputedStyle(canvas);
    const colours = {};
    const colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    pen.font = `11px ${style.fontFamily}`;
    pen.fillStyle = colour("line");
    for (const share of this.drawAxis()) pen.fillRect(share * width, 0, 1, this.height);
    for (const row of this.rows) this.drawRow(pen, row, width, colour);
  }

  // Returns where the ticks are, as shares of the width.
  drawAxis() {
    const least = Math.max((this.length * 110) / Math.max(this.canvas.clientWidth, 110), 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const tick = [1, 2, 5, 10].map((factor) => factor * power).find((round) => round >= least);
    const count = Math.ceil(this.length / tick) + 1;
    const times = Array.from({ length: count }, (_, index) => (Math.ceil(this.start / tick) + index) * tick);
    const shares = times.map((time) => (time - this.start) / this.length);
    const labels = times.map((time) => element("span", "", duration(time, 12)));
    labels.forEach((label, index) => (label.style.left = `${100 * shares[index]}%`));
    byId("timeline-axis").replaceChildren(...labels.filter((_, index) => shares[index] < 0.95));
    return shares;
  }

  drawRow(pen, { slices, top }, width, colour) {
    const x = (time) => ((time - this.start) / this.length) * width;
    for (const [start, length, name, tone, more] of slices) {
      const [left, right] = [Math.max(x(start), 0), Math.min(x(start + length), width)];
      if (right < left) continue;
      const span = right - left;
      pen.fillStyle = colour(tone);
      pen.fillRect(left, top, span > 4 ? span - 0.5 : Math.max(span, 0.2), Timeline.ROW - 1);
      if (span < 30) continue;
      pen.save();
      pen.beginPath();
      pen.rect(left, top, span - 3, Timeline.ROW);
      pen.clip();
      pen.fillStyle = colour(tone === "idle" ? "dim" : "on-colour");
      pen.fillText(more ? `${more + 1} events` : this.names[name], left + 4, top + 12.5);
      pen.restore();
    }
  }
}

if (byId("timeline-data")) new Timeline(JSON.parse(byId("timeline-data").textContent));
