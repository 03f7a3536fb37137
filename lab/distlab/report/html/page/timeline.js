// A lane per rank, on a canvas, since a run can have a hundred thousand marks.

// Each kind of mark has a band of the lane, as fractions of its height, so colour is not the only cue.
const MARKS = {
  collective: {label: "Collectives", top: 0.6, height: 0.22, width: 2},
  port: {label: "Ports", top: 0.39, height: 0.22, width: 3},
  write: {label: "Writes", top: 0.18, height: 0.22, width: 4},
  error: {label: "Errors", top: 0.12, height: 0.76, width: 2},
};
const AXIS_HEIGHT = 48, RIGHT_MARGIN = 20, REACH = 5, PIN_RADIUS = 9;

class Timeline {
  constructor() {
    Object.assign(this, data.timeline);
    const margin = (this.end - this.start || 1) * 0.015;
    this.whole = [Math.max(0, this.start - margin), this.end + margin];
    this.view = this.whole;
    this.hiddenKinds = new Set();
    this.selection = null;
    this.laneHeight = data.lanes.length <= 16 ? 34 : Math.max(3, Math.min(16, Math.floor(8000 / data.lanes.length)));
    this.gutter = 36 + 7.5 * Math.min(30, Math.max(8, ...data.lanes.map(lane => this.label(lane).join(" ").length)));
    this.culprits = data.lanes.map(isCulprit);
    this.pins = data.findings.map((finding, index) => ({...finding, index})).filter(each => each.time !== null).slice(0, 20);
    this.canvas = el("canvas", {
      role: "img", "aria-label": "Timeline with a lane per rank",
      pointerdown: event => this.press(event), pointermove: event => this.move(event), pointerup: () => this.release(),
      pointercancel: () => this.zoom(...this.view), pointerleave: () => tooltip.hidden = true,
      dblclick: () => this.zoom(...this.whole), wheel: event => this.wheel(event),
    });
  }

  label(lane) { return lane.rank === null ? [lane.name.slice(0, -lane.node.length - 1), lane.node] : [lane.name, lane.node]; }
  get span() { return this.view[1] - this.view[0]; }
  get scale() { return (this.width - this.gutter - RIGHT_MARGIN) / this.span; }
  x(time) { return this.gutter + (time - this.view[0]) * this.scale; }
  y(lane) { return AXIS_HEIGHT + lane * this.laneHeight; }
  timeAt(x) { return this.view[0] + (x - this.gutter) / this.scale; }

  zoom(from, to) {
    const span = Math.min(Math.max(to - from, 1e-4), this.whole[1] - this.whole[0]);
    const start = Math.max(this.whole[0], Math.min(from, this.whole[1] - span));
    this.view = [start, start + span];
    this.selection = null;
    this.draw();
  }

  zoomBy(factor, around = this.view[0] + this.span / 2) {
    this.zoom(...this.view.map(edge => around + (edge - around) * factor));
  }

  pan(seconds) { this.zoom(...this.view.map(edge => edge + seconds)); }

  wheel(event) {
    if (event.ctrlKey || event.metaKey) this.zoomBy(Math.exp(event.deltaY / 300), this.timeAt(event.offsetX));
    else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan((event.deltaX || event.deltaY) / this.scale);
    else return;
    event.preventDefault();
  }

  press(event) {
    if (event.button) return;
    this.selection = [event.offsetX, event.offsetX];
    if (event.isTrusted) this.canvas.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.selection) return showTooltip(event, this.describe(event.offsetX, event.offsetY));
    this.selection[1] = event.offsetX;
    tooltip.hidden = true;
    this.draw();
  }

  release() {
    const [left, right] = (this.selection ?? [0, 0]).sort((a, b) => a - b);
    this.zoom(...right - left > REACH ? [this.timeAt(left), this.timeAt(right)] : this.view);
  }

  describe(x, y) {
    if (x < this.gutter - REACH) return [];
    const time = this.timeAt(x), reach = REACH / this.scale, index = Math.floor((y - AXIS_HEIGHT) / this.laneHeight);
    const line = (at, kind, text, source) =>
      el("div", el(`i.swatch.${kind}`), el("span.muted", `${at.toFixed(3)} s `), text, source ? el("code.source", ` ${source}`) : null);
    const near = list => list.filter(each => Math.abs(each.time - time) <= reach * 1.6);
    const moments = near(this.moments).map(each => line(each.time, each.fault ? "fault" : "life", each.text));
    const pins = this.placedPins().filter(pin => Math.abs(pin.x - x) <= PIN_RADIUS);
    if (!data.lanes[index]) return [pins.map(each => line(each.time, "error", each.message)), moments];
    const found = [];
    for (const kind of this.kinds().reverse()) {
      const flat = this.marks[kind];
      for (let at = 0; at < flat.length; at += 4) {
        if (flat[at] === index && Math.abs(flat[at + 1] / 1e6 - time) <= reach) {
          found.push([flat[at + 1] / 1e6, kind, this.texts[flat[at + 2]], this.texts[flat[at + 3]]]);
        }
      }
    }
    const isHere = ([lane, start, end]) => lane === index && start <= time && time <= end + reach;
    const life = this.lives.find(isHere), wait = this.waits.find(isHere);
    return [
      el("b", this.label(data.lanes[index]).join(" on ")), moments,
      found.slice(0, 8).sort((a, b) => a[0] - b[0]).map(mark => line(...mark)),
      found.length > 8 && el("div.muted", `and ${found.length - 8} more: zoom in`),
      wait ? line(wait[1], "life", wait[3]) : null,
      life && !found.length ? line(life[2], "life", life[4]) : null,
    ];
  }

  kinds() { return Object.keys(MARKS).filter(kind => !this.hiddenKinds.has(kind)); }

  draw() {
    const {canvas} = this, style = getComputedStyle(canvas), pen = canvas.getContext("2d");
    const colour = name => style.getPropertyValue(`--${name}`);
    this.width = canvas.clientWidth;
    this.height = this.y(data.lanes.length) + 8;
    canvas.style.height = `${this.height}px`;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    this.drawFrame(pen, colour, style.fontFamily);
    pen.beginPath();
    pen.rect(this.gutter - 2, 0, this.width, this.height);
    pen.clip();
    this.drawLives(pen, colour);
    this.drawWaits(pen, colour, style.fontFamily);
    this.drawMarks(pen, colour);
    this.drawMoments(pen, colour, style.fontFamily);
    if (this.selection) {
      pen.globalAlpha = 0.18;
      pen.fillStyle = colour("accent");
      pen.fillRect(this.selection[0], 0, this.selection[1] - this.selection[0], this.height);
    }
  }

  drawFrame(pen, colour, family) {
    pen.font = `11px ${family}`;
    pen.textAlign = "center";
    for (const tick of ticks(...this.view, Math.max(2, (this.width - this.gutter) / 90))) {
      pen.fillStyle = colour("line");
      pen.fillRect(Math.round(this.x(tick)), 24, 1, this.height);
      pen.fillStyle = colour("muted");
      pen.fillText(`${tick} s`, this.x(tick), 14);
    }
    const size = this.laneHeight > 20 ? 13 : 11, every = Math.ceil(12 / this.laneHeight);
    data.lanes.forEach((lane, index) => {
      if (index % every) return;
      const [name, node] = this.label(lane), middle = this.y(index + 0.5), culprit = this.culprits[index];
      pen.font = `${size - 1}px ${family}`;
      pen.textAlign = "right";
      pen.fillStyle = colour("muted");
      pen.fillText(node, this.gutter - 14, middle);
      const room = this.gutter - 36 - pen.measureText(node).width;
      pen.font = `${culprit ? "bold " : ""}${size}px ${family}`;
      pen.textAlign = "left";
      pen.fillStyle = colour(culprit ? "fail" : lane.rank === null ? "muted" : "text");
      pen.fillText(name, 16, middle, room);
    });
  }

  drawLives(pen, colour) {
    for (const [lane, start, end, failed] of this.lives) {
      const left = Math.max(this.x(start), 0), right = Math.min(this.x(end), this.width + 9);
      if (right < left) continue;
      pen.fillStyle = colour(failed ? "life-failed" : "life");
      pen.beginPath();
      pen.roundRect(left, this.y(lane + 0.12), Math.max(2, right - left), this.laneHeight * 0.76, 4);
      pen.fill();
    }
  }

  drawWaits(pen, colour, family) {
    pen.font = `11px ${family}`;
    pen.textAlign = "left";
    for (const [lane, start, end, text] of this.waits) {
      const left = Math.max(this.x(start), this.gutter), width = Math.min(this.x(end), this.width) - left;
      if (width <= 0) continue;
      pen.fillStyle = colour("wait");
      pen.fillRect(left, this.y(lane + 0.12), width, this.laneHeight * 0.76);
      pen.fillStyle = colour("text");
      if (this.laneHeight >= 14 && pen.measureText(text).width + 16 < width) pen.fillText(text, left + 10, this.y(lane + 0.5));
    }
  }

  drawMarks(pen, colour) {
    const {scale, gutter, width, view: [from]} = this;
    for (const kind of this.kinds()) {
      const flat = this.marks[kind], mark = MARKS[kind], lastDrawn = new Int32Array(data.lanes.length);
      pen.fillStyle = colour(kind);
      for (let at = 0; at < flat.length; at += 4) {
        const lane = flat[at], x = Math.round(gutter + (flat[at + 1] / 1e6 - from) * scale);
        if (x < gutter || x > width || x === lastDrawn[lane]) continue;
        lastDrawn[lane] = x;
        pen.fillRect(x - 1, Math.round(this.y(lane + mark.top)), mark.width, Math.ceil(this.laneHeight * mark.height));
      }
    }
  }

  drawMoments(pen, colour, family) {
    for (const moment of this.moments) {
      const x = Math.round(this.x(moment.time));
      pen.fillStyle = colour(moment.fault ? "fault" : "muted");
      if (moment.until !== null) {
        pen.globalAlpha = 0.12;
        pen.fillRect(x, 32, this.x(moment.until) - x, this.height);
        pen.globalAlpha = 1;
      }
      if (moment.fault) pen.fillRect(x - 1, 32, 2, this.height);
      pen.fill(new Path2D(`M${x - 5} 30h10l-5 9z`));
    }
    pen.font = `bold 11px ${family}`;
    pen.textAlign = "center";
    for (const pin of this.placedPins()) {
      pen.fillStyle = colour("fail");
      pen.beginPath();
      pen.arc(pin.x, 36, PIN_RADIUS, 0, 2 * Math.PI);
      pen.fill();
      pen.fillStyle = colour("card");
      pen.fillText(pin.index + 1, pin.x, 36.5);
    }
  }

  // One bug often gives several findings at one moment. Their pins line up to the left of it, and hide none.
  placedPins() {
    let edge = Infinity;
    return [...this.pins].sort((a, b) => b.time - a.time || b.index - a.index).map(pin => {
      const x = this.x(pin.time);
      if (x <= this.width) edge = Math.min(x, edge - 2 * PIN_RADIUS - 1);
      return {...pin, x: x <= this.width ? edge : x};
    });
  }
}

function timelineSection() {
  if (!data.lanes.length) return null;
  const timeline = new Timeline();
  const toggle = kind => el("button.toggle", {
    "aria-pressed": "true",
    click(event) {
      const wasHidden = timeline.hiddenKinds.delete(kind);
      if (!wasHidden) timeline.hiddenKinds.add(kind);
      event.currentTarget.setAttribute("aria-pressed", wasHidden);
      timeline.draw();
    },
  }, el(`i.swatch.${kind}`), MARKS[kind].label, el("span.muted", (timeline.marks[kind].length / 4).toLocaleString("en")));
  const action = (text, title, click) => el("button", {title, "aria-label": title, click}, text);
  const faults = timeline.moments.filter(moment => moment.fault);
  for (const change of ["resize", "repaint"]) addEventListener(change, () => timeline.draw());
  return section("Timeline", 0,
    el("div.card",
      el("div.toolbar",
        ["write", "port", "collective", "error"].map(toggle),
        el("span.muted.hint", "Drag to zoom, hover for details"),
        action("‹", "Earlier", () => timeline.pan(-timeline.span / 3)),
        action("›", "Later", () => timeline.pan(timeline.span / 3)),
        action("+", "Zoom in", () => timeline.zoomBy(0.5)),
        action("−", "Zoom out", () => timeline.zoomBy(2)),
        action("Reset", "Show the whole run", () => timeline.zoom(...timeline.whole))),
      timeline.canvas,
      el("div.legend.key.muted",
        el("span", el("i.swatch.life"), "running"),
        timeline.lives.some(life => life[3]) && el("span", el("i.swatch.trouble"), "running, and ended in failure"),
        timeline.waits.length > 0 && el("span", el("i.swatch.wait"), "left waiting"),
        el("span", "▼ a job starts or ends"),
        timeline.pins.length > 0 && el("span", el("span.pin.fail", "1"), " a finding"),
        timeline.culprits.some(Boolean) && el("span", el("b.bad", "red"), " ranks are named by a finding")),
      faults.length > 0 && el("div.faults", faults.map(fault =>
        el("div", el("i.swatch.fault"), el("span.muted", `${fault.time.toFixed(2)} s `), fault.text)))),
    leftOut(timeline.thinned, "history.jsonl"));
}
