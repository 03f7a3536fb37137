// The verdict, its findings, what was checked, and the cells of a matrix.
function banner() {
  const conditions = (data.conditions ?? []).map(name => `condition ${name}`);
  const startedAt = data.startedAt && new Date(data.startedAt).toLocaleString("en-GB", {dateStyle: "medium", timeStyle: "short"});
  const headline = data.headline[0].toUpperCase() + data.headline.slice(1);
  return el(`header.banner.${data.verdict}`,
    el("h1", el("span.verdict", data.verdict), " ", el("span", headline)),
    el("div.chips", [...data.setting, ...conditions, startedAt].filter(Boolean).map(fact => el("span.chip", fact))),
    (data.jobs ?? []).map(job => el("div.job", el("b", `job ${job.name}`), el("code", job.command), el("span.muted", `launcher: ${job.launcher}`))),
    data.reproduce ? el("div.job", el("b", "reproduce"), el("code", data.reproduce)) : null);
}

// Findings often share a line. The first shows its code, and the others fold it.
function place(finding, index) {
  const code = finding.code.length > 0 && el("div.code", finding.code.map(([number, text, isOwn]) =>
    el(isOwn ? "div.own" : "div", el("span.number", number), el("code", text))));
  const first = data.findings.findIndex(other => other.source === finding.source);
  return [
    el("code.source", finding.source),
    finding.whyNoCode && el("span.muted", ` Its code is not shown: ${finding.whyNoCode}.`),
    code && (first < index ? el("details", el("summary.muted", `The same line as finding ${first + 1}`), code) : code),
  ];
}

const caller = call => el("div",
  el("code.source", call.source), call.function !== "<module>" && el("span.muted", ` in ${call.function}`), call.text && el("code.call", call.text));

function findingCard(finding, index) {
  const row = (label, ...parts) => [el("dt", label), el("dd", parts)];
  const ranks = finding.ranks.length > 8 ? [plural(finding.ranks.length, "rank")] : finding.ranks.map(rank => `rank ${rank}`);
  const places = [...ranks, ...finding.nodes.slice(0, 8), finding.port && `port ${finding.port}`];
  const hasValues = finding.expected !== null || finding.actual !== null;
  return el(`article.card.finding${finding.isExpected ? ".expected" : ""}`,
    el("div.top",
      el("span.pin", index + 1), el("code.kind", finding.kind), finding.isExpected && el("span.chip", "expected"),
      finding.confirmed && el("span.chip", {title: "It also showed in ranks that started as new processes."}, "confirmed from a cold start"),
      el("span.chips", places.filter(Boolean).map(place => el("span.chip", place)))),
    el("p.message", finding.message),
    el("dl",
      finding.source ? row("At", place(finding, index)) : null,
      finding.calls.length > 0 && row("Called from", finding.calls.map(caller)),
      finding.needs ? row("Needs", finding.needs) : null,
      finding.runs.length > 0 && row("Seen in", finding.runs.map(run => el("div", "the run ", runLink(el("code", run.name), run.link)))),
      hasValues && row("Value", el("code", number(finding.actual)), ", expected ", el("code", number(finding.expected))),
      finding.evidence.length > 0 && row("Evidence", el("pre", finding.evidence.join("\n"))),
      finding.consequences.length > 0 && row("Then", finding.consequences.map(text => el("div", text))),
      finding.fix ? row("Fix", el("div.fix", withCode(finding.fix))) : null,
      row("Explain", el("code", finding.explain))));
}

function findingsSection() {
  const reasons = [...new Set(data.checks.map(check => check.reason).filter(Boolean))];
  if (!data.findings.length && !reasons.length) return null;
  const list = el("div.stack"), more = paged(data.findings, 10, list, findingCard);
  const unknowns = reasons.map(reason => el("article.card.finding.unknown",
    el("div.top", el("code.kind", "unknown"),
      el("span.chips", data.checks.filter(check => check.reason === reason).map(check => el("span.chip", check.name)))),
    el("p.message", reason)));
  return section("Findings", data.findings.length + data.moreFindings,
    list, more, leftOut(data.moreFindings, "result.json"), el("div.stack", unknowns));
}

function checksSection() {
  if (!data.checks.length && !data.notes.length && !data.notChecked.length) return null;
  const about = check => check.reason ?? (check.findings ? `${plural(check.findings, "finding")}: ${check.kinds.join(", ")}` : check.summary);
  const worstFirst = ["fail", "unknown", "pass"].flatMap(verdict => data.checks.filter(check => check.verdict === verdict));
  const rows = worstFirst.map(check =>
    el("tr", el("td.tight", pill(check.verdict)), el("td.tight", el("code", check.name)), el("td.prose", about(check))));
  const skipped = data.notChecked.map(each =>
    el("tr", el("td.tight", pill("skipped", "not checked")), el(each.name.length > 20 ? "td.name" : "td.tight", el("code", each.name)), el("td.prose", each.reason)));
  const notes = el("tbody"), more = paged(data.notes, 8, notes, note =>
    el("tr", el("td.tight", pill("note")), el("td.tight", el("code", note.kind)), el("td.prose", note.message)));
  return section("Checks", 0,
    el("div.card.scrolls", el("table", el("tbody", rows, skipped), notes)), more, leftOut(data.moreNotes, "result.json"));
}

function cellsSection() {
  return section("Cells", data.cells.length, table(["Verdict", "Cell", "Result", "Time"], data.cells.map(cell => el("tr",
    el("td.tight", pill(cell.verdict)),
    el("td.path", el(cell.link ? "a" : "span", {href: cell.link}, el("code", cell.name))),
    el("td.prose", cell.gist),
    el("td.tight.muted", cell.seconds === null ? "" : `${cell.seconds.toFixed(1)} s`)))));
}
