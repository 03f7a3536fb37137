// Each published metric against the value that it should have.
const PLOT = {width: 540, height: 220, left: 64, right: 18, top: 12, bottom: 28};

function extent(values) {
  const low = Math.min(...values), high = Math.max(...values);
  const margin = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  return values.length ? [low - margin, high + margin] : [0, 1];
}

function plot(points) {
  const numbered = points.every(([step]) => typeof step === "number");
  const steps = points.map(([step], index) => numbered ? step : index);
  const [first, last] = extent(steps);
  const [low, high] = extent(points.flatMap(point => point.slice(1)).filter(value => value !== null));
  const right = PLOT.width - PLOT.right, bottom = PLOT.height - PLOT.bottom;
  const x = step => PLOT.left + (step - first) / (last - first) * (right - PLOT.left);
  const y = value => bottom - (value - low) / (high - low) * (bottom - PLOT.top);
  const stepName = index => String(points[index][0] ?? (points.length > 1 ? index : ""));
  const series = (column, name, radius) => {
    const values = points.map(point => point[column]);
    const starts = index => (values[index - 1] ?? null) === null;
    const path = values.map((value, index) => value === null ? "" : `${starts(index) ? "M" : "L"}${x(steps[index])} ${y(value)}`);
    const dotted = index => points.length <= 40 || (starts(index) && (values[index + 1] ?? null) === null);
    return svg("g", {class: name}, svg("path", {d: path.join("")}),
      values.map((value, index) => value !== null && dotted(index) && svg("circle", {cx: x(steps[index]), cy: y(value), r: radius})));
  };
  const stepTicks = points.length === 1 ? steps : ticks(first, last, 7).filter(tick => Number.isInteger(tick) && (numbered || points[tick]));
  function hover(event) {
    const box = event.currentTarget.getBoundingClientRect(), at = (event.clientX - box.left) / box.width * PLOT.width;
    const distances = steps.map(step => Math.abs(x(step) - at)), index = distances.indexOf(Math.min(...distances));
    showTooltip(event, el("b", stepName(index) && `step ${stepName(index)}`),
      el("div", `published ${number(points[index][1])}`), el("div", `expected ${number(points[index][2])}`));
  }
  return svg("svg", {viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, pointermove: hover, pointerleave: () => tooltip.hidden = true},
    ticks(low, high, 5).map(tick => [
      svg("line", {x1: PLOT.left, x2: right, y1: y(tick), y2: y(tick)}),
      svg("text", {x: PLOT.left - 8, y: y(tick) + 4, "text-anchor": "end"}, String(tick).length > 9 ? tick.toExponential(2) : tick)]),
    stepTicks.map(tick => svg("text", {x: x(tick), y: PLOT.height - 8, "text-anchor": "middle"}, numbered ? tick : stepName(tick))),
    series(2, "expected", 5.5), series(1, "actual", 3),
    points.map(([, actual], index) => actual === null && svg("path", {class: "missing", d: `M${x(steps[index]) - 4} ${bottom - 4}l8 8m0 -8l-8 8`})));
}

function metricCard({label, points, total}) {
  const gaps = points.filter(point => point[1] !== null && point[2] !== null).map(point => Math.abs(point[1] - point[2]));
  const facts = [
    total === 1 ? `${number(points[0][1])}, expected ${number(points[0][2])}` : plural(total, "point"),
    total > 1 && gaps.length && `largest difference ${Number(Math.max(...gaps).toPrecision(3))}`,
    total > 1 && points.some(point => point[1] === null) && "× marks a missing value",
  ];
  return el("figure.card",
    el("figcaption", el("b", label)), points.length > 0 && plot(points),
    el("div.legend", el("span", el("i.swatch.actual"), "published"), el("span", el("i.swatch.expected"), "expected"),
      el("span.muted.hint", facts.filter(Boolean).join(" · "))));
}

function metricsSection() {
  if (!data.metrics.length) return null;
  const grid = el("div.plots");
  return section("Metrics", data.metrics.length, grid, paged(data.metrics, 12, grid, metricCard));
}
