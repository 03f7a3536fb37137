"""`PYTHONPATH=tests python -m pictures [FOLDER]` writes the pictures, by default to docs/pictures."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pictures.screenshots import photograph

DOCS = Path(__file__).resolve().parents[2] / "docs"
PICTURES = {"report.png": "nav, .banner, #findings", "timeline.png": "#timeline"}
LARGEST_BYTES = 150_000


def audit(project):
    """Returns its report. The run folder is inside the project, so the page names it by a relative path."""
    command = [sys.executable, "-m", "distlab", "audit", "--seed", "1", "--", "python", "train.py"]
    if (status := subprocess.run(command, cwd=project).returncode) != 1:
        sys.exit(f"the audit should find the example's bug and exit with 1, and it exited with {status}")
    (report,) = project.glob(".distlab/runs/*/report.html")
    return report


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "first-audit")
        project.mkdir()
        shutil.copy(DOCS / "examples/first-audit/train.py", project)
        report = audit(project)
        for name, parts in PICTURES.items():
            photograph(report, parts, folder / name)
            if (size := (folder / name).stat().st_size) > LARGEST_BYTES:
                sys.exit(f"{name} has {size:,} bytes, and may have {LARGEST_BYTES:,}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if sys.argv[1:] else DOCS / "pictures")
