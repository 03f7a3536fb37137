"""Pictures of parts of a report."""

import math

from support.reports import chromium, evaluate

WIDTH = 1100
_MARGIN = 20


def photograph(report, parts, picture):
    """Takes the page with only those of its parts that a CSS selector names, in the light theme."""
    script = f"""<script>
        for (const part of document.querySelectorAll("nav, main > *")) part.hidden = !part.matches({parts!r});
        document.body.style.width = "{WIDTH}px";
        document.documentElement.style.cssText = "overflow: hidden; scrollbar-gutter: auto";
        document.querySelector("main").style.cssText = "display: flow-root; padding-bottom: {_MARGIN}px";
        setTheme(false);
    </script></body>"""
    cut = report.with_name("cut.html")
    cut.write_text(report.read_text("utf-8").replace("</body>", script), "utf-8")
    height = math.ceil(evaluate(cut, "return document.body.getBoundingClientRect().height"))
    chromium(cut, f"--window-size={WIDTH},{height}", "--hide-scrollbars", f"--screenshot={picture}")
