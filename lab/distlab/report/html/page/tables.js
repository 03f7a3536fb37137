// Files, ports and stacks.
function deed({who, what, source, times, bad}) {
  return el("div.deed", el("b", who), " ", el(bad ? "span.bad" : "span", what),
    times > 1 && el("span.muted", ` ×${times.toLocaleString("en")}`), source && [" ", el("code.source", {title: source}, withoutSitePackages(source))]);
}

function pagedTable(headings, rows, render) {
  const card = table(headings, []);
  return [card, paged(rows, 20, card.querySelector("tbody"), render)];
}

function tableSection(title, {rows, more}, headings, render, ...after) {
  if (!rows.length && !after.length) {
    return data.watched ? null : section(title, 0, el("p.muted", "This run was not watched, so none were recorded."));
  }
  return section(title, rows.length + more, pagedTable(headings, rows, render), after, leftOut(more, "history.jsonl"));
}

const blame = row => row.findings.map(kind => [" ", pill("fail", kind)]);

function filesSection() {
  const {rows, more} = data.files, headings = ["File", "Disk", "Who changed it", "Size"];
  if (!rows.length) return tableSection("Files", data.files);
  const own = rows.filter(row => row.isUsers), others = rows.filter(row => !row.isUsers);
  return section("Files", own.length,
    own.length ? pagedTable(headings, own, fileRow) : el("p.muted", "The job left no file of its own."),
    others.length > 0 && el("details.fold",
      el("summary", `${plural(others.length, "other file")}: temporary files and caches`), pagedTable(headings, others, fileRow)),
    leftOut(more, "history.jsonl"));
}

function fileRow(row) {
  return el("tr",
    el("td.path", el(row.link ? "a" : "span", {href: row.link, download: row.link && ""}, el("code", row.path)), blame(row)),
    el("td.tight.muted", row.disk),
    el("td", row.writers.length ? row.writers.map(deed) : el("span.muted", "not seen")),
    el("td.tight.muted", row.size === null ? "" : bytes(row.size)));
}

function portsSection() {
  return tableSection("Ports", data.ports, ["Port", "Who listened", "Who tried to connect"], row => el("tr",
    el("td.path", el("code", `${row.node}:${row.port}`), !row.fixed && el("span.muted", " (any free port)"), blame(row)),
    el("td", row.listeners.length ? row.listeners.map(deed) : el("span.muted", "nobody")),
    el("td", row.diallers.length ? row.diallers.map(deed) : el("span.muted", "nobody"), row.blocked.map(text => el("div.bad", text)))),
  ...data.ports.lookups.map(lookup => deed({...lookup, bad: true})));
}

// Runs of library frames fold away, so that the user's own lines stand out.
function frameList(frames) {
  const runs = [];
  for (const [file, line, name, own] of frames) {
    if (runs.at(-1)?.own !== own) runs.push({own, lines: []});
    runs.at(-1).lines.push(el(own ? "div.own" : "div", el("span", `${withoutSitePackages(file)}:${line}`), " in ", el("span", name)));
  }
  return el("div.frames", runs.map(({own, lines}) => own || lines.length < 3 ? lines :
    el("details", {open: runs.length === 1 && ""}, el("summary", `${lines.length} library frames`), lines)));
}

function stackList(rows) {
  const list = el("div.stack");
  return [list, paged(rows, 8, list, row => el("article.card.trace",
    el("div.top", el("b", row.who), pill(row.raised ? "fail" : "note", row.title)),
    row.frames.length ? frameList(row.frames) : el("p.muted", "No Python stack was seen."),
    row.details.length > 0 && el("pre", row.details.join("\n"))))];
}

function stacksSection() {
  const {rows, more} = data.stacks;
  if (!rows.length) return null;
  // A launcher mostly repeats that a rank has failed.
  const folded = rows.every(row => row.isLaunchers) ? [] : rows.filter(row => row.isLaunchers);
  const shown = rows.filter(row => !folded.includes(row));
  return section("Stacks", shown.length + more, stackList(shown),
    folded.length > 0 && el("details.fold", el("summary", `${plural(folded.length, "stack")} of launchers`), stackList(folded)),
    leftOut(more, "history.jsonl"));
}
