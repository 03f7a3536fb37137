import time

import pytest
from support.jobs import TORCH

PROMPT = r"\(Pdb\) "


def test_a_rank_gets_a_working_prompt_and_the_timeout_waits(cli_on_each_runtime):
    cli = cli_on_each_runtime
    cli.job(
        """
        barrier()
        loss = 40 + RANK
        if RANK == 1:
            breakpoint()
            print("stepped", "over")
            loss += 0
        barrier()
        print("loss is", loss)
        """
    )
    terminal = cli.in_terminal("run", "--out", "run", "--timeout", "8")
    terminal.expect(r"rank 1 \(node1.*is in the debugger")
    terminal.expect(PROMPT)
    terminal.ask("p loss + 1, NODE", r"\(42, 'node1'\)")
    # The up arrow recalls the line, which only a real terminal in the rank can do.
    terminal.ask("\x1b[A", r"\(42, 'node1'\)")
    terminal.send("half a line\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.expect(PROMPT)
    time.sleep(8.5)
    terminal.send("next\rnext\r!loss = 7\rcontinue\r")
    terminal.expect("stepped over")
    assert terminal.exit_status() == 0, terminal.before
    assert "loss is 7" in (cli.path / "run/logs/train.rank1.log").read_text()
    assert terminal.getecho()


def test_ranks_take_turns_and_a_step_into_a_barrier_hands_over(cli):
    cli.job(
        """
        import pdb
        barrier()
        sys.stdout = open(os.devnull, "w")
        breakpoint() if RANK else pdb.set_trace()
        barrier()
        done = True
        """
    )
    terminal = cli.in_terminal("run")
    turns = []
    for command in ("until 7", "continue", "continue"):
        terminal.expect(r"--- rank (\d)")
        turns.append(int(terminal.match[1]))
        terminal.expect(PROMPT)
        terminal.ask("print('this is', RANK)", f"this is {turns[-1]}")
        terminal.send(f"{command}\r")
    assert turns in ([0, 1, 0], [1, 0, 1])
    assert terminal.exit_status() == 0, terminal.before


def test_a_rank_that_waits_for_the_debugged_one_is_not_hung(cli):
    cli.job(
        """
        dist.init_process_group("gloo")
        if RANK == 1:
            breakpoint()
        dist.barrier()
        """,
        TORCH,
    )
    terminal = cli.in_terminal("run", "--warm", "--hang-after", "2")
    terminal.expect(PROMPT)
    # Both ranks are now inside torch.distributed, and would count as hung.
    terminal.send("import datetime; dist.TCPStore(NODE, 1, timeout=datetime.timedelta(seconds=3))\r")
    terminal.expect(r"\*\*\* .*Error")
    terminal.send("continue\r")
    assert terminal.exit_status() == 0, terminal.before


def test_ctrl_c_twice_ends_the_run_and_restores_the_terminal(cli):
    cli.job("barrier(); breakpoint(); barrier()")
    terminal = cli.in_terminal("run")
    terminal.expect(PROMPT)
    terminal.send("\x03\x03")
    assert terminal.exit_status() == 130
    assert terminal.getecho()
    assert cli.scratch_folders() == []


def test_a_thread_can_stop_and_quit_fails_the_rank(cli):
    cli.job(
        """
        import concurrent.futures
        def load(number):
            breakpoint()
            return number
        barrier()
        if RANK == 1:
            concurrent.futures.ThreadPoolExecutor().submit(load, 21).result()
        """
    )
    terminal = cli.in_terminal("run")
    terminal.expect(PROMPT)
    terminal.ask("p number * 2", "42")
    terminal.ask("quit", r"rank-failed.*BdbQuit")
    assert terminal.exit_status() == 1


def test_with_no_terminal_a_breakpoint_is_a_note(cli):
    cli.job("for _ in range(1000): barrier(); breakpoint()")
    assert "a breakpoint (job.py, in <module>) was passed over" in cli("run", "--out", "run")
    assert {note["kind"] for note in cli.result("run")["notes"]} == {"breakpoint"}


@pytest.mark.sweep
@pytest.mark.parametrize("options", [["--launcher", "torchrun"], ["--launcher", "torchrun", "--no-watch"]])
def test_under_torchrun(cli, options):
    cli.job("barrier()\nif RANK: breakpoint()\nbarrier()")
    terminal = cli.in_terminal("run", *options)
    terminal.expect(PROMPT)
    terminal.ask("p RANK + 41", "42")
    terminal.send("continue\r")
    assert terminal.exit_status() == (3 if "--no-watch" in options else 0), terminal.before


@pytest.mark.sweep
def test_in_a_ray_task(cli):
    cli.job(
        """
        @ray.remote
        def double(number):
            breakpoint()
            return 2 * number
        ray.init()
        assert ray.get(double.remote(21)) == 42
        """,
        "import ray\n",
    )
    terminal = cli.in_terminal("run", "--launcher", "ray", "--nodes", "1")
    terminal.expect(PROMPT)
    terminal.ask("p number * 3", "63")
    terminal.send("continue\r")
    assert terminal.exit_status() == 0, terminal.before
