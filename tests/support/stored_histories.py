"""The histories of real runs in `tests/histories`, which are judged again with no cluster.

`make histories` runs the gallery and the planted bugs, and adds those runs that are not stored yet. A stored run is
never recorded again, because it stands for the run folders that users keep.
"""

import json
import lzma
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDER = CHECKOUT / "tests" / "histories"
VERDICTS = FOLDER / "verdicts.jsonl"
HOME = "/home/user"


def essence(result):
    """What may not change about a stored run, from its `result.json`. Messages may be reworded."""
    fields = ("kind", "job", "ranks", "nodes", "path", "port", "source")
    return {
        "verdict": result["verdict"],
        "checks": {check["name"]: check["verdict"] for check in result["checks"]},
        "findings": [
            {name: finding[name] for name in fields if finding[name] not in (None, [])}
            for check in result["checks"]
            for finding in check["findings"]
        ],
        "notes": sorted({note["kind"] for note in result["notes"]}),
    }


def stored_verdicts():
    lines = VERDICTS.read_text().splitlines() if VERDICTS.exists() else []
    return {verdict.pop("run"): verdict for verdict in map(json.loads, lines)}


def archive_of(name):
    return FOLDER / f"{name.partition('/')[0]}.json.xz"


@cache
def read_archive(archive):
    """Each run's files, by their paths in its folder."""
    return json.loads(lzma.decompress(archive.read_bytes())) if archive.exists() else {}


def unpack(name, folder):
    for path, text in read_archive(archive_of(name))[name].items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    return folder


def set_aside(test, run_folders, tmp_path, drafts):
    """Keeps the runs of a test that passed, with this machine's paths replaced."""
    places = {tmp_path: f"{HOME}/lab", sys.prefix: "/venv", sys.base_prefix: "/python", CHECKOUT: f"{HOME}/distlab"}
    places |= {tmp_path.parent: f"{HOME}/others", Path.home(): HOME}
    places = {str(place): neutral for place, neutral in places.items()}
    own = re.compile("|".join(rf"{re.escape(place)}(?![\w-])" for place in sorted(places, key=len, reverse=True)))

    def portable(file):
        return own.sub(lambda match: places[match[0]], file.read_text(encoding="utf-8"))

    singles = [each for folder in run_folders for each in (list(folder.glob("cells/*")) or [folder])]
    for number, folder in enumerate(sorted(singles), 1):
        kept = [*folder.glob("**/scenario.yaml"), *folder.glob("**/history.jsonl"), *folder.glob("**/data/*")]
        files = {str(file.relative_to(folder)): portable(file) for file in kept if not _is_the_jobs(file, folder)}
        name = f"{test.removeprefix('tests/')}#{number}"
        draft = {"run": name, "files": files, "verdict": essence(json.loads(portable(folder / "result.json")))}
        (drafts / f"{tmp_path.parent.name}-{tmp_path.name}-{number}.json").write_text(json.dumps(draft))


def _is_the_jobs(file, folder):
    return "files" in file.relative_to(folder).parts


def add(drafts):
    verdicts, additions = stored_verdicts(), defaultdict(dict)
    for draft in (json.loads(file.read_text()) for file in drafts.glob("*.json")):
        if (name := draft["run"]) not in verdicts:
            verdicts[name], additions[archive_of(name)][name] = draft["verdict"], draft["files"]
    FOLDER.mkdir(exist_ok=True)
    for archive, runs in additions.items():
        text = json.dumps(read_archive(archive) | runs, sort_keys=True)
        archive.write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))
    VERDICTS.write_text("".join(json.dumps({"run": name, **verdicts[name]}) + "\n" for name in sorted(verdicts)))
    print(f"added {sum(map(len, additions.values()))} runs; {len(verdicts)} are stored")


if __name__ == "__main__":
    add(Path(sys.argv[1]))
