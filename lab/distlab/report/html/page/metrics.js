// Each published metric against the value that it should have.
const PLOT = {width: 540, height: 220, left: 64, right: 18, top: 12, bottom: 28};

// An axis spans at least `least`, so that it does not magnify rounding errors.
function extent(values, least = 0) {
  const low = Math.min(...values), high = Math.max(...values);
  const margin = Math.max((high - low) * 0.08, (least - (high - low)) / 2) || Math.abs(high) * 0.1 || 1;
  return values.length ? [low - margin, high + margin] : [0, 1];
}

const magnitude = values => Math.max(0, ...values.map(Math.abs));
const gapsOf = points => points.filter(point => point[1] !== null && point[2] !== null).map(point => Math.abs(point[1] - point[2]));

// A plot's horizontal lines. A label that would be too long says how far its line is above the lowest.
function valueAxis(low, high, y) {
  const values = ticks(low, high, 5);
  const short = value => [String(value), value.toExponential()].find(text => text.length <= 9);
  const label = (value, index) => values.every(short) ? short(value)
    : index ? `+${(value - values[0]).toExponential(1)}` : `≈${Number(value.toPrecision(5))}`;
  return values.map((value, index) => [
    svg("line", {x1: PLOT.left, x2: PLOT.width - PLOT.right, y1: y(value), y2: y(value)}),
    svg("text", {class: "value", x: PLOT.left - 8, y: y(value) + 4, "text-anchor": "end"}, label(value, index))]);
}

function plot(points, isRight) {
  const numbered = points.every(([step]) => typeof step === "number");
  const steps = points.map(([step], index) => numbered ? step : index);
  const [first, last] = extent(steps);
  const values = points.flatMap(point => point.slice(1)).filter(value => value !== null);
  // Values that count as equal must look equal.
  const [low, high] = extent(values, isRight ? Math.max(magnitude(values) * 0.1, magnitude(gapsOf(points)) * 100) : magnitude(values) * 1e-9);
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
  const stepTicks = ticks(first, last, 7).filter(tick => Number.isInteger(tick) && (numbered || points[tick]));
  function hover(event) {
    const box = event.currentTarget.getBoundingClientRect(), at = (event.clientX - box.left) / box.width * PLOT.width;
    const distances = steps.map(step => Math.abs(x(step) - at)), index = distances.indexOf(Math.min(...distances));
    showTooltip(event, el("b", stepName(index) && `step ${stepName(index)}`),
      el("div", `published ${number(points[index][1])}`), el("div", `expected ${number(points[index][2])}`));
  }
  return svg("svg", {viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, pointermove: hover, pointerleave: () => tooltip.hidden = true},
    valueAxis(low, high, y),
    stepTicks.map(tick => svg("text", {x: x(tick), y: PLOT.height - 8, "text-anchor": "middle"}, numbered ? tick : stepName(tick))),
    series(2, "expected", 5.5), series(1, "actual", 3),
    points.map(([, actual], index) => actual === null && svg("path", {class: "missing", d: `M${x(steps[index]) - 4} ${bottom - 4}l8 8m0 -8l-8 8`})));
}

const agreement = ({wrong, total}) => wrong !== null && total > 0 &&
  (wrong ? pill("fail", total > 1 ? `differs at ${plural(wrong, "point")}` : "differs") : pill("pass", "agrees"));

function metricCard(metric) {
  const {label, points, total, wrong} = metric, gaps = gapsOf(points);
  const facts = [
    plural(total, "point"),
    gaps.length && `largest difference ${Number(Math.max(...gaps).toPrecision(3))}`,
    points.some(point => point[1] === null) && "× marks a missing value",
  ];
  return el("figure.card",
    el("figcaption", el("b", label), " ", agreement(metric)), plot(points, wrong === 0),
    el("div.legend", el("span", el("i.swatch.actual"), "published"), el("span", el("i.swatch.expected"), "expected"),
      el("span.muted.hint", facts.filter(Boolean).join(" · "))));
}

function metricRow(metric) {
  const [, actual, expected] = metric.points[0] ?? [null, null, null];
  // Two values that differ must not be rounded to one.
  const shown = metric.wrong && actual !== null && number(actual) === number(expected) ? String : number;
  return el("tr", el("td.tight", agreement(metric)), el("td.prose", metric.label),
    [actual, expected].map(value => el("td.tight", el("code", shown(value)))));
}

function metricsSection() {
  if (!data.metrics.length) return null;
  const single = data.metrics.filter(metric => metric.total <= 1), series = data.metrics.filter(metric => metric.total > 1);
  const grid = el("div.plots");
  return section("Metrics", data.metrics.length,
    single.length > 0 && pagedTable(["", "Metric", "Published", "Expected"], single, metricRow),
    series.length > 0 && [grid, paged(series, 12, grid, metricCard)]);
}
