// Puts the page together.
const builders = data.cells
  ? [cellsSection, findingsSection, checksSection]
  : [findingsSection, checksSection, clustersSection, comparedSection, timelineSection, stacksSection, trainingSection, metricsSection, filesSection, portsSection, logsSection];
const sections = builders.map(build => build()).filter(Boolean);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  dispatchEvent(new Event("repaint"));
}

document.body.append(
  el("nav", el("div",
    el("a.brand", {href: "#"}, "distlab"), el("span.muted.title", data.title),
    sections.map(each => el("a", {href: `#${each.id}`}, each.dataset.title)),
    el("button", {click: () => setTheme(document.documentElement.dataset.theme !== "dark")}, "Theme"))),
  el("main", banner(), sections),
  tooltip);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
setTheme(prefersDark.matches);
