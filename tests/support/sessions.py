"""Runs pytest as a user would, in a process and a folder of its own, and reads what it reported."""

import os
import subprocess
import sys
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from xml.etree import ElementTree

from support.jobs import PEERS, PLAIN
from support.needs import require
from support.sharing import once

_OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}


@dataclass
class Case:
    """One test, as the JUnit file has it."""

    outcome: str
    message: str
    text: str
    properties: list

    def values(self, name):
        return [value for key, value in self.properties if key == f"distlab.{name}"]

    @property
    def folder(self):
        (folder,) = self.values("folder")
        return Path(folder)


@dataclass
class Session:
    folder: str
    status: int
    output: str

    def __repr__(self):
        return self.output

    @property
    def cases(self):
        assert os.path.exists(f"{self.folder}.xml"), self.output
        cases = {}
        for case in ElementTree.parse(f"{self.folder}.xml").iter("testcase"):
            properties = [(each.get("name"), each.get("value")) for each in case.iter("property")]
            cases[case.get("name")] = Case("passed", "", "", properties)
            for end in (each for each in case if each.tag in _OUTCOMES):
                outcome = "xfailed" if end.get("type") == "pytest.xfail" else _OUTCOMES[end.tag]
                cases[case.get("name")] = Case(outcome, end.get("message"), end.text or "", properties)
        return cases

    @property
    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}

    def case(self, name, outcome):
        assert self.outcomes.get(name) == outcome, self.output
        return self.cases[name]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def plain_job(body, folder="."):
    """The files of a job.py that has the names of PEERS."""
    return {f"{folder}/peers.py": PEERS, f"{folder}/job.py": PLAIN + textwrap.dedent(body).lstrip("\n")}


def run_pytest(folder, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
    own = {"DISTLAB_RUNTIME": "namespaces", "DISTLAB_QUEUE": f"{folder}.queue", "COLUMNS": "200", "CI": ""}
    command = [sys.executable, "-m", "pytest", f"--junitxml={folder}.xml", f"--basetemp={folder}.tmp", *arguments]
    require(
        *(name for name in ("docker", "namespaces") if name in str([*arguments, (own | variables)["DISTLAB_RUNTIME"]]))
    )
    done = subprocess.run(
        command, cwd=folder, env=inherited | own | variables, capture_output=True, text=True, timeout=1500
    )
    return Session(str(folder), done.returncode, done.stdout + done.stderr)


def run_once(tmp_path_factory, name, files, *arguments, **variables):
    """A session that many tests look at."""
    made = once(
        tmp_path_factory, name, lambda folder: asdict(run_pytest(write_files(folder, files), *arguments, **variables))
    )
    return Session(**made)
