"""A job that fails for want of what the caller has is unknown, and one that only looked for it is still blamed."""

import shlex
import subprocess

import pytest
from support.jobs import PLAIN, Project
from support.needs import program, require

VALUE = "withheld-4f9a8b7c"
sweep = pytest.mark.sweep


@pytest.fixture
def project(shared_lab, tmp_path, monkeypatch):
    """A project in a subfolder, whose caller has a variable and a program."""
    (repo := tmp_path / "repo").mkdir()
    project = Project(shared_lab, repo, "namespaces", nodes=1)
    project._outs = (tmp_path / f"run{number}" for number in range(9))
    for name in ("../common.py", "../pkg/__init__.py", "../data/a.txt", "local/a.txt", f"{VALUE}/a.txt"):
        project.write(name, "x = 1")
    project.write("../env.sh", "true")
    project.write("../../bin/prepare", "#!/bin/sh\necho 1").chmod(0o755)
    project.write(".env", "API_TOKEN=abc")
    monkeypatch.setenv("DATA_DIR", VALUE)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    return project


def run_it(project, body, **options):
    if body.startswith("#!"):
        project.write("job.sh", body)
        return project.run(command=f"{body.split()[0][2:]} job.sh", launcher="env", **options)
    return project.job(body, PLAIN + "import argparse, glob, shutil; from pathlib import Path\n", **options)


def options_in(cure):
    words = shlex.split(cure.rpartition("; pass ")[2])
    return {words[0][2:].replace("-", "_"): words[1::2]}


def table(rows):
    """The rows whose names begin with a dot are left to the sweeps."""
    return [pytest.param(body, id=name.lstrip("."), marks=[sweep] * (name[0] == ".")) for name, body in rows.items()]


WANTS_THE_VARIABLE = {
    "key": "os.environ['DATA_DIR']",
    "none": "root = os.getenv('DATA_DIR')\ndef load(folder):\n    return os.path.join(folder, 'a.txt')\nload(root)",
    "exit": "if not os.environ.get('DATA_DIR'):\n    print('nowhere to read from')\n    sys.exit(2)",
    "default": "root = Path(os.getenv('DATA_DIR', '/data'))\n(root / 'a.txt').read_text()",
    "set-u": '#!/bin/sh\nset -u\nls "$DATA_DIR"',
    ".bash": '#!/bin/bash\nset -euo pipefail\nls "${DATA_DIR}"',
    ".required": '#!/bin/bash\n: "${DATA_DIR:?say where}"',
    ".tested": '#!/bin/bash\nif [ -z "$DATA_DIR" ]; then echo "set DATA_DIR first"; exit 1; fi',
    ".hole": "#!/bin/sh\nexec python -c 'import sys; open(sys.argv[1])' $DATA_DIR/a.txt",
    ".assert": "assert 'DATA_DIR' in os.environ",
    ".silent-exit": "if os.getenv('DATA_DIR') is None:\n    sys.exit(4)",
    ".argparse": "p = argparse.ArgumentParser()\np.add_argument('--data-dir', default=os.getenv('DATA_DIR'))\n"
    "args = p.parse_args()\nPath(args.data_dir)",
    ".attribute": "class C:\n    def __init__(self):\n        self.root = os.getenv('DATA_DIR')\nC().root.strip()",
    ".dict": "config = {'root': os.getenv('DATA_DIR'), 'n': 1}\nconfig['root'] + '/a'",
    ".in-a-path": "open(f\"{os.getenv('DATA_DIR')}/a.txt\")",
    ".expandvars": "open(os.path.expandvars('$DATA_DIR/a.txt'))",
    ".helper": "def need(key):\n    if key in os.environ:\n        return os.environ[key]\n    raise OSError('no')\n"
    "need('DATA_DIR')",
    ".listed": "lacking = [x for x in ('HOME', 'DATA_DIR') if x not in os.environ]\nassert not lacking",
    ".gathered": "lacking = []\nfor x in ('HOME', 'DATA_DIR'):\n    os.getenv(x) or lacking.append(x)\n"
    "sys.exit(f'set {lacking}')",
    ".printed": "try:\n    int(os.getenv('DATA_DIR'))\nexcept Exception:\n    __import__('traceback').print_exc()\n"
    "    sys.exit(1)",
    ".reraised": "try:\n    os.environ['DATA_DIR']\nexcept KeyError:\n    raise RuntimeError('no data') from None",
    ".caught": "try:\n    os.environ['DATA_DIR']\nexcept KeyError:\n    sys.exit('no data')",
    ".child": "subprocess.run([sys.executable, '-c', 'import os; os.environ[\"DATA_DIR\"]'], check=True)",
}
WANTS_A_MOUNT = {
    "import": "sys.path.append('..')\nimport common",
    "file": "open('../data/a.txt')",
    "glob": "files = sorted(glob.glob('../data/*.txt'))\nfiles[0]",
    "program": "subprocess.run(['prepare'], check=True)",
    ".package": "sys.path.insert(0, str(Path(__file__).resolve().parents[1]))\nfrom pkg import x",
    ".caught": "sys.path.append('..')\ntry:\n    import common\nexcept ImportError as e:\n    sys.exit(str(e))",
    ".own-parent": "sys.path.append('../..')\nfrom repo import common",
    ".tested": "assert os.path.exists('../data/a.txt')",
    ".named": "if not Path('../data').is_dir():\n    raise SystemExit('no data set')",
    ".chdir": "os.chdir('..')\nopen('data/a.txt')",
    ".write": "open('../data/new.txt', 'w').close()",
    ".sourced": "#!/bin/bash\nset -e\nsource ../env.sh",
    ".shell": "#!/bin/sh\nset -e\nprepare\ntrue",
    ".through-a-shell": "subprocess.check_output('prepare --all', shell=True)",
    ".which": "if shutil.which('prepare') is None:\n    raise RuntimeError('install it')",
}
WANTS_THE_REPOSITORY = {
    "checked": "subprocess.check_output(['git', 'rev-parse', 'HEAD'])",
    ".output": "commit = os.popen('git rev-parse HEAD').read().split()[0]",
    ".status": "done = subprocess.run(['git', 'status'], capture_output=True)\nassert done.returncode == 0",
    ".shell": "#!/bin/sh\nset -e\nCOMMIT=$(git rev-parse HEAD)",
}
HAS_ITS_OWN_BUG = {
    "another-none": "root = os.getenv('DATA_DIR')\nmodel = None\nprint(root, model.weight)",
    "another-argument": "root, rate = os.getenv('DATA_DIR'), None\nprint(root, float(rate))",
    "computed": "def train(name):\n    return 2\nloss = train(os.getenv('DATA_DIR'))\nassert loss < 1",
    "optional": "try:\n    commit = subprocess.check_output(['git', 'rev-parse', 'HEAD'])\nexcept Exception:\n"
    "    commit = None\nos.path.exists('../data')\n[][0]",
    "got-over": "#!/bin/sh\nprepare\ncat ../nothing ../data/a.txt/ $DATA_DIR\necho bad shape\nexit 1",
    "nobodys": "os.environ['NOBODY_HAS_THIS']",
    ".same-key": "os.getenv('DATA_DIR')\n{}['lr']",
    ".advice": "os.getenv('DATA_DIR')\nraise ValueError('bad shape; try DATA_DIR=x')",
    ".own-words": "os.getenv('DATA_DIR')\nif WORLD:\n    raise ValueError('too few samples in DATA_DIR')",
    ".own-last-words": "os.getenv('DATA_DIR')\nif WORLD:\n    sys.exit('too few samples in DATA_DIR')",
    ".same-line": "root, weights = os.getenv('DATA_DIR'), None\nprint(root, weights[0])",
    ".has-default": "name = os.getenv('DATA_DIR', 'x')\nprint(name + None)",
    ".misspelt": "open(os.getenv('DATA_DIR', 'local') + '/b.txt')",
    ".other-exit": "if os.getenv('DATA_DIR') == 'x':\n    sys.exit('wrong data')\nsys.exit('diverged')",
    ".same-name": "def a():\n    x = os.getenv('DATA_DIR')\ndef b():\n    x = None\n    x + 1\na()\nb()",
    ".no-module": "sys.path.append('..')\nimport uncommon",
    ".not-on-the-path": "import common",
    ".no-file": "open('../data/b.txt')",
    ".no-program": "subprocess.run(['prepare-nothing'])",
    ".removed": "os.remove('local/a.txt')\nopen('local/a.txt')",
    ".git-then-exit": "os.system('git rev-parse HEAD')\nsys.exit(1)",
}


@pytest.fixture
def repository(project):
    require("git")
    author = ["-c", "user.name=a", "-c", "user.email=a@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], [*author, "commit", "-qm", "a", "--allow-empty"]):
        subprocess.run([program("git"), *words], cwd=project.path.parent, check=True)


@pytest.mark.parametrize("body", table(WANTS_THE_VARIABLE))
def test_a_variable_is_named_and_its_value_is_not_stored(project, body):
    run = run_it(project, body)
    assert run.unknown().endswith("--pass-env DATA_DIR") and run.result.check("run").reason_codes == ["withheld"]
    assert not [path for path in run.folder.path.rglob("*") if path.is_file() and VALUE in path.read_text()]


@pytest.mark.parametrize("body", table(WANTS_A_MOUNT))
def test_the_mount_that_is_named_cures_the_job(project, body):
    run_it(project, body, **options_in(run_it(project, body).unknown())).assert_passed()


@pytest.mark.parametrize("body", table(WANTS_THE_REPOSITORY))
def test_the_repository_is_named(project, repository, body):
    reason = run_it(project, body).unknown()
    assert "the git repository" in reason
    run_it(project, body, **options_in(reason)).assert_passed()


@sweep
def test_a_variable_that_a_batch_script_hands_on_is_named(project):
    project.write("job.py", "import argparse; p = argparse.ArgumentParser(); p.add_argument('--data'); p.parse_args()")
    project.write("job.sbatch", "#!/bin/bash\nsrun python job.py --data $DATA_DIR")
    assert "--pass-env DATA_DIR" in project.run(command="job.sbatch").unknown()


@sweep
def test_a_worktree_needs_its_repository(project, repository):
    subprocess.run([program("git"), "worktree", "add", "-q", "../tree"], cwd=project.path, check=True)
    project.path = project.path.with_name("tree")
    body = WANTS_THE_REPOSITORY["checked"]
    run_it(project, body, **options_in(run_it(project, body).unknown())).assert_passed()


@pytest.mark.parametrize("body", table(HAS_ITS_OWN_BUG))
def test_a_look_up_excuses_no_other_failure(project, repository, body):
    run_it(project, body).only("rank-failed")


def test_what_is_hidden_is_named_unless_the_run_makes_it(project):
    assert "stop hiding local" in run_it(project, "open('local/a.txt')", hide="local").unknown()
    body = "RANK or write('local/a.txt')\nbarrier()\nopen('local/a.txt')\nbarrier()"
    run_it(project, body, hide="local", nodes=2).only("missing-on-node", [1])


@sweep
def test_a_hidden_file_of_variables_is_named(project):
    body = "if os.path.isfile('.env'):\n    os.environ['API_TOKEN'] = 'read'\nos.environ['API_TOKEN']"
    assert "stop hiding .env" in run_it(project, body, hide=".env").unknown()


@sweep
def test_a_look_up_does_not_disturb_torch(project):
    body = """
        import copy
        step = torch.compile(lambda x: x + (os.getenv("DATA_DIR") is None), backend="eager", fullgraph=True)
        assert step(torch.zeros(1)) == 1 and copy.deepcopy(os.environ) == os.environ
        torch.zeros(int(os.getenv("DATA_DIR")))
    """
    assert "job.py:5" in project.torch_job(body).unknown()


def test_a_folder_that_only_looks_like_a_runs_reaches_the_nodes(project):
    for name in ("scenario.yaml", "result.json", "history.jsonl", "cells/a/history.jsonl", "logs/a.log"):
        project.write(f"sweep/{name}", '{"event": "start"}')
    first = run_it(project, "open('sweep/result.json')").assert_clean()
    first.folder.path.rename(project.path / "earlier")
    run_it(project, "assert not os.path.exists('earlier')").assert_clean()
