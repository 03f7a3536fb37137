// The other runs behind a verdict: the clusters that an audit tried, and the runs that checks compared.
const runLink = (text, link) => el(link ? "a" : "span", {href: link}, text);

function clustersSection() {
  if (!data.clusters.length) return null;
  return section("Clusters", data.clusters.length, table(["Verdict", "Cluster"], data.clusters.map(each =>
    el("tr", el("td.tight", pill(each.verdict)), el("td.prose", runLink(each.cluster, each.link))))));
}

function sideBySide(compared) {
  const headings = ["", ...compared.columns.map(column => runLink(column.title, column.link))];
  const rows = compared.rows.map(row => el(row.differs ? "tr.differs" : "tr",
    el("td.prose", row.label, row.differs && [" ", pill("fail", "differs")]),
    row.cells.map(cell => el("td.prose", el("code", cell)))));
  return el("div.compared", el("h3", compared.title, " ", el("span.chip", compared.check)), table(headings, rows));
}

function comparedSection() {
  return data.compared.length ? section("Compared", data.compared.length, el("div.stack", data.compared.map(sideBySide))) : null;
}
