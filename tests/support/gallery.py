"""The rows of the gallery."""

from pathlib import Path

from distlab.scenario.loading.loader import load_scenario

GALLERY = Path(__file__).resolve().parents[2] / "scenarios" / "gallery"
ROWS = sorted(file.parent.name for file in GALLERY.glob("*/broken.scenario.yaml"))


def load_row(row, form):
    return load_scenario(GALLERY / row / f"{form}.scenario.yaml")
