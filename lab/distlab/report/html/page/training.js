// Each rank's loss and gradient norm by step, and the samples that it saw.
const STRIP = {width: 1100, left: 64, right: 150, row: 18, gap: 4, bottom: 22};
const SIGHTS = {alone: "seen by this rank alone", repeated: "seen more than once by this rank", shared: "also seen by another rank"};
const ORDERS = {
  index: "by index in the dataset", subset: "by index, with those that nobody saw last",
  rank: "as the ranks saw them, and told apart by content", step: "by step; shared means at the same step",
};
// Reds are left for what is wrong.
const rankColour = row => `hsl(${30 + (190 + row * 108) % 283} 65% 47%)`;
const grouped = count => count.toLocaleString("en");
const pointerAt = (event, width) => {
  const box = event.currentTarget.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top].map(each => each / box.width * width);
};

function curvePlot(view, {steps, points}) {
  const [first, last] = extent([steps[0][0], steps.at(-1)[1]]), middles = steps.map(([from, to]) => (from + to) / 2);
  const values = points.flat().filter(point => point && point[0] !== null).flatMap(point => point.slice(1, 3));
  const [low, high] = extent(values, magnitude(values) * 0.01);
  const right = PLOT.width - PLOT.right, bottom = PLOT.height - PLOT.bottom;
  const x = step => PLOT.left + (step - first) / (last - first) * (right - PLOT.left);
  const y = value => bottom - (value - low) / (high - low) * (bottom - PLOT.top);
  function line(own, row) {
    const has = index => (own[index]?.[0] ?? null) !== null, known = own.map((_, index) => index).filter(has);
    const path = known.map(index => `${has(index - 1) ? "L" : "M"}${x(middles[index])} ${y(own[index][0])}`);
    const ranges = known.map(index => `M${x(middles[index])} ${y(own[index][1])}V${y(own[index][2])}`);
    const dots = known.filter(index => steps.length <= 40 || !(has(index - 1) || has(index + 1)));
    return svg("g", {class: "rank", stroke: rankColour(row), fill: rankColour(row)},
      svg("path", {class: "range", d: ranges.join("")}), svg("path", {d: path.join("")}),
      dots.map(index => svg("circle", {cx: x(middles[index]), cy: y(own[index][0]), r: 1.5})));
  }
  function hover(event) {
    const [at] = pointerAt(event, PLOT.width), distances = middles.map(step => Math.abs(x(step) - at));
    const index = distances.indexOf(Math.min(...distances)), [from, to] = steps[index];
    const words = point => !point ? "not recorded" : [
      point[0] !== null && number(point[0]) + (point[1] < point[2] ? ` (${number(point[1])} to ${number(point[2])})` : ""), point[3],
    ].filter(Boolean).join(", ");
    const rows = points.map((own, row) => ({row, point: own[index]})).sort((a, b) => !a.point?.[3] - !b.point?.[3]);
    showTooltip(event, el("b", from === to ? `step ${from}` : `steps ${from} to ${to}`),
      rows.slice(0, 16).map(({row, point}) => el("div", rankSwatch(row), `rank ${view.ranks[row]}: ${words(point)}`)));
  }
  return svg("svg", {viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, pointermove: hover, pointerleave: () => tooltip.hidden = true},
    valueAxis(low, high, y),
    ticks(first, last, 7).filter(tick => Number.isInteger(tick) && tick > 0)
      .map(tick => svg("text", {x: x(tick), y: PLOT.height - 8, "text-anchor": "middle"}, tick)),
    svg("path", {class: "trouble", d: steps.map(([from], index) => {
      const left = x(from - 0.5), width = Math.max(2, x((steps[index + 1]?.[0] ?? steps[index][1] + 1) - 0.5) - left);
      return points.some(own => own[index]?.[3]) ? `M${left} ${PLOT.top}h${width}V${bottom}h${-width}z` : "";
    }).join("")}),
    points.map(line));
}

function rankSwatch(row) {
  const swatch = el("i.swatch");
  swatch.style.background = rankColour(row);
  return swatch;
}

function curveCard(view, curve) {
  const facts = [
    view.ranks.length > 1 && new Set(curve.points.map(String)).size === 1 && "the same on all ranks",
    curve.stride > 1 && `a point is the mean of ${curve.stride} steps, with their range`,
    curve.points.some(own => own.includes(null)) && "a gap has no recorded value",
  ];
  return el("figure.card.curve",
    el("figcaption", el("b", curve.label), el("span.muted", " by optimizer step")), curvePlot(view, curve),
    el("div.legend", curve.trouble && el("span.bad", el("i.swatch.trouble"), `not finite: first ${curve.trouble}`),
      el("span.muted.hint", facts.filter(Boolean).join(" · "))));
}

function sampleStrip(view, map) {
  const {starts, size} = map, right = STRIP.width - STRIP.right, pitch = STRIP.row + STRIP.gap, total = counts => counts.reduce((a, b) => a + b, 0);
  const x = place => STRIP.left + place / size * (right - STRIP.left);
  const rows = map.rows.map((counts, row) => ({name: `rank ${view.ranks[row]}`, counts, isBad: isCulprit({job: view.job, rank: view.ranks[row]})}));
  if (total(map.unseen)) rows.push({name: "no rank", counts: {[map.isFinished ? "unseen" : "unreached"]: map.unseen}});
  const words = {...SIGHTS, unseen: "never seen", unreached: "not reached"};
  function draw({name, counts, isBad}, row) {
    const floors = map.unseen.map(() => row * pitch + STRIP.row), middle = row * pitch + 13;
    const bars = Object.entries(counts).map(([kind, cells]) => svg("path", {class: `cells ${kind}`, d: cells.map((count, cell) => {
      if (!count) return "";
      // One sample among thousands must still show.
      const height = Math.max(2, count / (starts[cell + 1] - starts[cell]) * STRIP.row), top = Math.max(row * pitch, floors[cell] -= height);
      return `M${x(starts[cell])} ${top}H${x(starts[cell + 1])}v${height}H${x(starts[cell])}z`;
    }).join("")}));
    const shared = total(counts.shared ?? []), all = total(Object.values(counts).map(total));
    return svg("g",
      svg("rect", {x: STRIP.left, y: row * pitch, width: right - STRIP.left, height: STRIP.row}), bars,
      svg("text", {x: STRIP.left - 8, y: middle, "text-anchor": "end", class: isBad ? "culprit" : null}, name),
      svg("text", {x: right + 8, y: middle}, grouped(all) + (shared ? ` (${shared === all ? "all" : grouped(shared)} shared)` : "")));
  }
  function hover(event) {
    const [across, down] = pointerAt(event, STRIP.width), row = rows[Math.floor(down / pitch)];
    const cell = starts.findIndex((start, index) => x(start) <= across && across < x(starts[index + 1]));
    if (!row || cell < 0) return showTooltip(event);
    const [from, to] = [starts[cell], starts[cell + 1] - 1];
    showTooltip(event, el("b", `${row.name}, ${from === to ? `sample ${from}` : `samples ${from} to ${to}`}`),
      Object.entries(row.counts).map(([kind, cells]) => cells[cell] > 0 && el("div", `${grouped(cells[cell])} ${words[kind]}`)));
  }
  const height = rows.length * pitch + STRIP.bottom, unseen = total(map.unseen);
  const facts = [plural(size, "sample"), `${map.shared ? grouped(map.shared) : "none"} on several ranks`,
    unseen > 0 && `${grouped(unseen)} ${words[map.isFinished ? "unseen" : "unreached"]}`];
  return [
    el("span.facts", facts.filter(Boolean).join(" · ")),
    svg("svg", {viewBox: `0 0 ${STRIP.width} ${height}`, pointermove: hover, pointerleave: () => tooltip.hidden = true}, rows.map(draw),
      ticks(0, size, 10).filter(tick => Number.isInteger(tick) && tick < size)
        .map(tick => svg("text", {x: x(tick), y: height - 8, "text-anchor": "middle"}, grouped(tick)))),
    el("div.legend", Object.keys(words).filter(kind => rows.some(row => row.counts[kind]?.some(Boolean)))
      .map(kind => el("span", el(`i.swatch.${kind}`), words[kind])), el("span.muted.hint", `ordered ${ORDERS[map.order]}`)),
  ];
}

function samplesCard(view) {
  const holder = el("div.strip"), show = index => holder.replaceChildren(...sampleStrip(view, view.samples[index]));
  // A sampler's padding shares a few samples in every pass, so the first of the worst is shown.
  const shares = view.samples.map(map => map.label.startsWith("evaluation") ? 0 : map.shared / map.size), start = shares.indexOf(Math.max(...shares));
  show(start);
  return el("figure.card.samples",
    el("figcaption.top", el("b", "samples by rank"),
      el("select", {change: event => show(event.target.value), "aria-label": "pass"},
        view.samples.map((map, index) => el("option", {value: index, selected: index === start && ""}, map.label))),
      view.morePasses > 0 && el("span.muted", `${grouped(view.morePasses)} more between them are not shown`)),
    holder);
}

function trainingSection() {
  if (!data.training) return null;
  const {views, more} = data.training;
  return section("Training", 0, el("div.stack", views.map(view => [
    el("div.legend", el("b", `${view.name}: ${plural(view.steps, "optimizer step")}`),
      view.ranks.map((rank, row) => el("span", rankSwatch(row), `rank ${rank}`)),
      view.moreRanks > 0 && el("span.muted", `${plural(view.moreRanks, "more rank")} not shown`)),
    view.curves.length > 0 && el("div.plots", view.curves.map(curve => curveCard(view, curve))),
    view.samples.length > 0 && samplesCard(view),
  ])), leftOut(more, "the run's data/ folder"));
}
