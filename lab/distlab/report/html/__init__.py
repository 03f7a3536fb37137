"""report.html, one page that draws itself."""
