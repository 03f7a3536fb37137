// The run's data, and the only ways in which it reaches the page: as text nodes and attribute values.
const data = JSON.parse(document.getElementById("data").textContent);

function fill(node, parts) {
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false) continue;
    if (part instanceof Node || typeof part !== "object") node.append(part);
    else for (const [key, value] of Object.entries(part)) {
      if (typeof value === "function") node.addEventListener(key, value);
      else if (value !== false && value !== null) node.setAttribute(key, value);
    }
  }
  return node;
}

// el("p.muted", {title: "x", click: handler}, "text", child)
function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, parts);
}

function svg(tag, ...parts) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), parts);
}

const ABOUT = {
  Clusters: "The audit ran the job on each of these. The experiments, such as resume, are repeated only where a shared disk may change their result.",
  Compared: "The runs that checks compared, side by side. A blue heading leads to that run's own report.",
  Timeline: "What each process did in this run, and when.",
  Stacks: "Where each process was when it raised an exception or was stopped.",
  Training: "What each rank computed, and which samples it was given.",
  Metrics: "What the job published, beside what it should have.",
  Files: "The files that the job changed. A node sees only its own disk and the shared one.",
  Ports: "Every port that a process listened on or connected to.",
};

function section(title, count, ...parts) {
  const badge = count ? el("span.count", count.toLocaleString("en")) : null;
  return el("section", {id: title.toLowerCase(), "data-title": title}, el("h2", title, badge), ABOUT[title] && el("p.about", ABOUT[title]), parts);
}

function table(headings, rows) {
  const head = el("thead", el("tr", headings.map(heading => el("th", heading))));
  return el("div.card.scrolls", el("table", head, el("tbody", rows)));
}

// Builds a long list a page at a time, so that the report opens at once.
function paged(items, pageSize, holder, render) {
  let shown = 0;
  const button = el("button.more", {click: extend});
  function extend() {
    const next = items.slice(shown, shown + (shown ? pageSize * 10 : pageSize));
    holder.append(...next.map((item, index) => render(item, shown + index)));
    shown += next.length;
    button.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
    button.hidden = shown >= items.length;
  }
  extend();
  return button;
}

const leftOut = (count, where) => count ? el("p.muted", `${count.toLocaleString("en")} more are only in ${where}.`) : null;
const pill = (verdict, text = verdict) => el(`span.pill.${verdict}`, text);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const number = value => value === null ? "missing" : String(Number(value.toPrecision(7)));

// The lab's sentences put code between backticks.
const withCode = text => text.split(/`([^`\n]+)`/).map((part, index) => index % 2 ? el("code", part) : part);
const withoutSitePackages = path => path.replace(/^.*\/(site|dist)-packages\//, "");

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return power ? `${(size / 1000 ** power).toFixed(1)} ${"kMGT"[power - 1]}B` : `${size} B`;
}

// Round values between low and high, about `count` of them.
function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find(factor => factor * power >= rough) * power;
  const first = Math.ceil(low / step), length = Math.floor(high / step) - first + 1;
  return Array.from({length: Math.min(length || 0, 50)}, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

// A finding that was made in another run says nothing about what the ranks did in this one.
const isCulprit = lane => data.findings.some(each => !each.runs.length && each.ranks.includes(lane.rank) && (each.job ?? lane.job) === lane.job);

const tooltip = el("div.tooltip", {hidden: ""});

function showTooltip(pointer, ...parts) {
  tooltip.replaceChildren();
  fill(tooltip, parts).hidden = !tooltip.childNodes.length;
  const below = pointer.clientY + 16, fits = below + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${Math.max(4, Math.min(pointer.clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${fits ? below : pointer.clientY - tooltip.offsetHeight - 10}px`;
}
