// Each rank's output, filtered by rank and by text.
const logName = log => log.lane === null ? log.file : data.lanes[log.lane].name;
const lastLine = text => text.slice(text.lastIndexOf("\n") + 1).slice(0, 200);

function logPanel(log, wanted, open) {
  const matching = text => wanted ? text.split("\n").filter(line => line.toLowerCase().includes(wanted)).join("\n") : text;
  const head = matching(log.head), tail = matching(log.tail), lane = data.lanes[log.lane];
  if (wanted && !head && !tail) return null;
  const body = el("div.output");
  function reveal() {
    if (body.hasChildNodes()) return;
    const gap = log.skipped > 0 && el("div.gap", `${bytes(log.skipped)} left out here; `, el("a", {href: log.link}, "open the whole log"));
    fill(body, [el("pre", head || (log.size ? "" : "(no output)")), gap, tail ? el("pre", tail) : null]);
  }
  if (open) reveal();
  return el("details.card.log", {open: open && "", toggle: reveal},
    el("summary", el(lane && isCulprit(lane) ? "b.bad" : "b", logName(log)), lane && lane.rank !== null ? el("span.muted", lane.node) : null,
      el("code.muted.last", lastLine(tail || head)), el("a", {href: log.link}, bytes(log.size))),
    body);
}

function logsSection() {
  if (!data.logs.length) return null;
  const results = el("div");
  const rank = el("select", {"aria-label": "Rank", change: show},
    el("option", {value: ""}, "All ranks"), data.logs.map((log, index) => el("option", {value: index}, logName(log))));
  const search = el("input", {type: "search", placeholder: "Filter lines", "aria-label": "Filter lines", input: show});
  function show() {
    const logs = rank.value ? [data.logs[rank.value]] : data.logs, wanted = search.value.toLowerCase();
    const featured = logs.find(log => log.lane !== null && isCulprit(data.lanes[log.lane])) ?? logs[0];
    const panels = logs.map(log => logPanel(log, wanted, wanted !== "" || log === featured)).filter(Boolean);
    const list = el("div.stack.close");
    results.replaceChildren(list, paged(panels, 16, list, panel => panel));
    if (!panels.length) list.append(el("p.muted", "No line of these excerpts matches."));
  }
  show();
  return section("Logs", data.logs.length, el("div.filters", rank, search), results);
}
