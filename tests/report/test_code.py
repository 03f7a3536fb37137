"""A finding shows the code that ran, and nothing else of the user's."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from distlab import open_run
from distlab.history.result import Call, Code, Finding
from distlab.history.runs import Run
from distlab.lab.excerpts.attaching import attach_code
from distlab.lab.excerpts.literal_secrets import mask_literals
from distlab.lab.excerpts.project_files import ProjectFiles
from distlab.report.verdict import verdict_text
from support.reports import embedded, evaluate, failed, writer_finding

ONE_RANK = {"launcher": "env", "nodes": 1, "command": "python job.py"}


def test_the_lines_and_the_calls_outlive_the_project(project):
    body = """
        def save(name):
            open(name, "w").close()

        def finish():
            save(f"log{RANK}.txt")
            save("model.pt")

        finish()
        barrier()
    """
    run = project.job(body, rank_zero_only=["*.pt"])
    finding = run.only("non-zero-writer")
    assert [(each.source, each.function) for each in finding.calls] == [
        ("job.py:9", "<module>"),
        ("job.py:7", "finish"),
        ("job.py:3", "save"),
    ]
    shutil.rmtree(project.path)
    again = open_run(run.folder.path).judge()
    assert again == run.result
    assert verdict_text(again).splitlines()[3:11] == [
        "  at       job.py:3",
        "             1 | import json, os, socket, subprocess, sys, time; from peers import *",
        "             2 | def save(name):",
        '           > 3 |     open(name, "w").close()',
        "             4 |",
        "             5 | def finish():",
        '  from     job.py:7 in finish: save("model.pt")',
        "           job.py:9: finish()",
    ]


def test_a_finding_about_training_has_its_calls(project):
    body = """
        def load():
            return torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8)

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in load():
            model(batch).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    finding = project.torch_job(body).only("duplicate-data")
    assert finding.calls[0].text == "for batch in load():" and "DataLoader" in finding.calls[1].text


@pytest.mark.parametrize(
    ("first_line", "encoding", "ending"),
    [("# first", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\n"), ("# a form feed: \f.", "utf-8", "\r")],
)
def test_lines_are_read_as_python_reads_them(project, first_line, encoding, ending):
    lines = [first_line, "if True:", "\t1 / 0  # caf\xe9", "# " + "long " * 5000, ""]
    (project.path / "job.py").write_bytes(ending.join(lines).encode(encoding))
    code = project.run(**ONE_RANK).only("rank-failed").code
    assert (code.line, code.first_line, code.lines[:3]) == (3, 1, [first_line, "if True:", "    1 / 0  # caf\xe9"])
    assert len(code.lines) == 4 and len(code.lines[3]) == 200


@pytest.mark.needs("chromium")
def test_secrets_are_masked_and_source_stays_text(project, monkeypatch):
    monkeypatch.setenv("GREETING", "sesame-street")
    hostile = "# </script><img src=x> [bold] \x1b]0;title\x07"
    padding = "x" * 185
    body = f"""
        def fail(**given):
            api_key = "opensesame"
            1 / 0  {hostile}
            # {padding} sesame-street
        fail(password="sesame-seed")
    """
    run = project.job(body, nodes=1, pass_env=["GREETING"])
    text = verdict_text(run.result)
    assert "sesam" not in text + run.folder.result_file.read_text()
    shown = hostile.replace("\x1b", "\\x1b").replace("\x07", "\\x07")
    assert shown in text and 'api_key = "**********"' in text
    script = (
        """return [".code .own code", ".call", "#findings", "img"].map(x => document.querySelector(x)?.innerText)"""
    )
    own, call, card, image = evaluate(run.folder.report_file, script)
    assert (own, call, image) == (f"    1 / 0  {shown}", 'fail(password="***********")', None)
    assert "sesam" not in card and "distlab explain rank-failed" in card


@pytest.mark.parametrize(
    "name", ["../outside.py", "link.py", "linked/outside.py", ".env", "hidden.py", "pipe.py", "no.py"]
)
def test_a_made_up_path_leads_to_no_other_file(project, name):
    for file in ("../outside.py", ".env", "hidden.py"):
        project.write(file, "private = 1\n")
    (project.path / "link.py").symlink_to("../outside.py")
    (project.path / "linked").symlink_to(project.path.parent)
    os.mkfifo(project.path / "pipe.py")
    project.write("job.py", f"exec(compile('1 / 0', {name!r}, 'exec'))\n")
    run = project.run(**ONE_RANK, hide=["hidden.py"])
    finding = run.only("rank-failed")
    assert (finding.source, finding.code, finding.calls[-1].text) == (f"{name}:1", None, None)
    assert "private = 1" not in run.folder.result_file.read_text()


def test_a_file_that_the_job_overwrote_is_not_passed_off_as_what_ran(project):
    project.write("made.py", "innocent = 1\n")
    run = project.job("write('made.py', '1 / 0')\nimport made", nodes=1)
    assert run.only("rank-failed").code == Code(line=1, why_not_shown="the job itself wrote this file")
    assert "innocent" not in verdict_text(run.result) and "job.py:3: import made" in verdict_text(run.result)


def test_nor_is_one_that_was_edited_during_the_run(project):
    project.after_jobs = lambda _: project.write("job.py", "edited = 1\nedited = 2\n")
    run = project.job("1 / 0", nodes=1)
    assert "(its code is not shown: the file was changed during the run)" in verdict_text(run.result)
    assert embedded(run.folder.report_file)["findings"][0]["code"] == []


def test_a_check_may_name_a_line_of_a_shell_script(project):
    project.write("go.sbatch", "#!/bin/bash\nexport HF_TOKEN=opensesame\nsrun python train.py\n")
    stored = open_run(project.job("pass", nodes=1).folder.path)
    run, finding = Run(stored.scenario, stored.history), Finding(kind="mine", message="", source="go.sbatch:3")
    attach_code([finding], run, {}, ProjectFiles(run, [], time.time(), lambda text: mask_literals(text, {})))
    assert finding.code.lines == ["#!/bin/bash", "export HF_TOKEN=**********", "srun python train.py"]


def test_a_line_that_was_reached_in_two_ways_gets_only_the_calls_that_they_share(project):
    body = """
        def save():
            open("model.pt", "w").write(str(RANK))
        def finish():
            save()
        if RANK:
            finish()
        else:
            finish()
        barrier()
    """
    finding = project.job(body, shared=["."]).only("write-conflict")
    lines = [each.source for each in finding.calls]
    # The check may date the finding by one of the writes, and that write's own calls are then known.
    assert lines[-2:] == ["job.py:5", "job.py:3"] and lines[:-2] in ([], ["job.py:7"], ["job.py:9"])
    finding.time = None
    stored = open_run(project.path.parent / "run0")
    run = Run(stored.scenario, stored.history)
    attach_code([finding], run, {}, ProjectFiles(run, [], time.time(), str))
    assert [each.source for each in finding.calls] == ["job.py:5", "job.py:3"]


@pytest.mark.needs("namespaces")
def test_a_pass_loads_none_of_this(tmp_path):
    script = """if True:
        import json, sys, distlab
        job = {"command": "true", "launcher": "env", "independent": True}
        scenario = distlab.load_scenario({"jobs": {"main": job}})
        from distlab.lab.options import RunOptions
        from distlab.lab.runner import Runner
        from distlab.report.terminal.plain import PlainProgress
        from distlab.report.verdict import verdict_text
        with Runner() as lab, PlainProgress(None) as progress:
            result = lab.run(scenario, RunOptions(runtime="namespaces", progress=progress))
        print(json.dumps([verdict_text(result), *sys.modules]))
    """
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    verdict, *modules = json.loads(output.stdout.splitlines()[-1])
    assert verdict.startswith("PASS")
    assert [each for each in modules if each.endswith(("lab.excerpts", "report.code", "terminal.aftermath"))] == []


def test_findings_at_one_line_show_it_once():
    shown = {
        "code": Code(line=41, first_line=41, lines=["save()"]),
        "calls": [Call(source="train.py:41", function="f")],
    }
    findings = [writer_finding(rank, kind=kind, **shown) for kind in "abcd" for rank in range(9)]
    text = verdict_text(failed(*findings))
    assert text.count("| save()") == 1
    assert [text.count(f"distlab explain {kind}") for kind in "abcd"] == [1] * 4


@pytest.mark.parametrize(
    "line",
    [
        'HF_TOKEN: str = "sesame"',
        "os.environ['WANDB_API_KEY'] = 'sesame'",
        '{"password": "open sesame", "user": "me"}',
        'token = (\n    "open"\n    "sesame"\n)',
        'secret = """\nsesame\n"""',
        'os.environ.get("HF_TOKEN", "sesame")',
        'os.getenv("HF_TOKEN") or "sesame"',
        'parser.add_argument("--hub-token", type=str, default="sesame")',
        'run(["login", "--token", "sesame"])',
        'wandb.login(key="sesame")',
        'get(url, auth=("me", "sesame"))',
        "export AWS_SECRET_ACCESS_KEY=sesame",
        "hf auth login --token sesame",
        'connect("postgres://me:sesame@db/runs")',
        'get("https://host/data?access_token=sesame")',
        'headers = ["Bearer sesame123"]',
        'use("hf_' + "sesame" * 4 + '")',
        "# sk-" + "sesame" * 4,
        'use("' + "sesame0" * 6 + '")',
        'use("pasted-sesame")',
    ],
)
def test_a_typed_secret_is_masked(line):
    masked = mask_literals(line, {"MY_TOKEN": "pasted-sesame"})
    assert "sesame" not in masked and masked.count("\n") == line.count("\n")


@pytest.mark.parametrize(
    "line",
    [
        'tokenizer = load("bert-base-uncased", pad_token="[PAD]", eos_token="</s>")',
        'token = os.environ["HF_TOKEN"]',
        "login(token=token, password=args.password)",
        'best = max(runs, key="loss")',
        'parser.add_argument("--token", help="for the hub")',
        'torch.save(model.state_dict(), "out/checkpoints/resnet50_epoch_10_of_the_second_run.pt")',
        "export HF_TOKEN=$MY_TOKEN",
        "MAX_TOKENS=4096",
        'dist.init_process_group("gloo", init_method="tcp://node0:29500")',
    ],
)
def test_ordinary_code_is_left_alone(line):
    assert mask_literals(line, {"SSH_AUTH_SOCK": "checkpoints", "TOKENIZERS_PARALLELISM": "uncased"}) == line
