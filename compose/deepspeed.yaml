# Written by `distlab compose`.
#
# `docker compose up` runs the jobs without distlab, and `docker compose down -v` removes what they left. Every node
# exits with 0 only if all jobs succeed.
#
# Left out: all watching and checks; the simulated GPUs.
services:
  node0:
    hostname: node0
    command:
      - train NODE_RANK=0 NNODES=2 NPROC_PER_NODE=2 MASTER_ADDR=node0 MASTER_PORT=29500 -- python -m deepspeed.launcher.runner --hostfile /tmp/distlab-train.hostfile --no_ssh --node_rank 0 --master_addr node0 --master_port 29500 train.py --deepspeed_config zero2.json
    user: '0'
    shm_size: 17179869184
    build: &id001
      context: .
      dockerfile: Dockerfile
      args:
        PACKAGES: deepspeed>=0.14.5 numpy torch>=2.4
    environment: &id002
      LANG: C.UTF-8
      PYTHONUNBUFFERED: '1'
      OMP_NUM_THREADS: '1'
      GIT_DISCOVERY_ACROSS_FILESYSTEM: '1'
      HF_HUB_OFFLINE: '1'
      WANDB_MODE: offline
      HOME: /root
      DISTLAB_PLAN: |
        {"nodes": ["node0", "node1"],
         "jobs": {"train": {"processes": 2}},
         "timeout": 600,
         "project": "/project",
         "folders": ["/.distlab/kit", "/tmp", "/root", "/project", "/project/out"],
         "private": {"/.distlab/seeds/2": "/project"},
         "shared": {},
         "left_out": ["/.distlab/seeds/2/out"],
         "files": {"/.distlab/kit/distlab.py": "def record(*args, **kwargs): pass\n", "/tmp/distlab-train.hostfile": "node0 slots=2\nnode1 slots=2\n"},
         "kit": "/.distlab/kit",
         "state": "/.distlab/state"}
    volumes: &id003
      - state:/.distlab/state
      - type: bind
        source: ../scenarios/deepspeed
        target: /.distlab/seeds/2
        read_only: true
      - type: volume
        source: shared0
        target: /project/out
        volume:
          nocopy: true
    entrypoint: &id004
      - python3
      - -Ic
      - |
        """Starts one node's processes in their jobs' order, and exits with 0 once every job on every node has succeeded.

        Each argument is one process: JOB NAME=VALUE... -- COMMAND. Nodes tell each other of progress by files in STATE.
        """

        import contextlib
        import json
        import os
        import re
        import shlex
        import shutil
        import signal
        import socket
        import subprocess
        import sys
        import threading
        import time
        from pathlib import Path

        PLAN = json.loads(os.environ.pop("DISTLAB_PLAN"))
        NODE, STATE, KIT = socket.gethostname(), Path(PLAN["state"]), PLAN["kit"]
        children: list[subprocess.Popen[bytes]] = []


        def mark(name: str, text: str = "") -> None:
            (draft := STATE / f".{NODE}.{threading.get_ident()}").write_text(text)
            draft.rename(STATE / name)


        def has_succeeded(job: str) -> bool:
            return len(list(STATE.glob(f"done:{job}:*"))) == int(PLAN["jobs"][job]["processes"])


        def is_listening(port: int) -> bool:
            tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
            return re.search(rf":{port:04X} \w+:0000 0A ", tables) is not None


        def prepare() -> None:
            def unwanted(folder: str, names: list[str]) -> list[str]:
                paths = {name: Path(folder, name) for name in names}
                marks = ("pyvenv.cfg", "conda-meta")
                environments = [name for name in names if any(os.path.exists(paths[name] / each) for each in marks)]
                return [".distlab", *environments, *(name for name in names if str(paths[name]) in PLAN["left_out"])]

            for folder in PLAN["folders"]:
                os.makedirs(folder, exist_ok=True)
            python = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$$@"\n'
            for path, text in {**PLAN["files"], f"{KIT}/python": python}.items():
                if not os.path.exists(path):
                    Path(path).write_text(text)
                    Path(path).chmod(0o755)
            if not (copied := Path(KIT, "copied")).exists():
                for source, target in (PLAN["private"] | (PLAN["shared"] if PLAN["nodes"][0] == NODE else {})).items():
                    shutil.copytree(source, target, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
                copied.touch()
            os.environ["PATH"] += f":{KIT}"
            os.environ["PYTHONPATH"] = ":".join(filter(None, [KIT, os.environ.get("PYTHONPATH")]))
            mark(f"up:{NODE}", json.dumps({f"ADDRESS_{NODE}": socket.gethostbyname(NODE)}))


        def run(number: int, line: str) -> None:
            name, *words = shlex.split(line)
            job, ready = PLAN["jobs"][name], PLAN["jobs"][name].get("ready", {})
            awaited = job.get("after", [])
            while not all((STATE / f"up:{node}").exists() for node in PLAN["nodes"]):
                time.sleep(0.1)
            while not all((STATE / f"ready:{each}").exists() or has_succeeded(each) for each in awaited):
                time.sleep(0.1)
            env = dict(os.environ)
            for told in [*STATE.glob("up:*"), *STATE.glob("ready:*")]:
                env |= json.loads(told.read_text())
            env["DISTLAB_NODE"], env["DISTLAB_NODE_ADDRESS"] = NODE, env[f"ADDRESS_{NODE}"]

            def expand(word: str) -> str:
                return re.sub(r"\$$(?:(\w+)|\{(\w+)\})", lambda found: env.get(found[1] or found[2], found[0]), word)

            def become_ready(groups: dict[str, str]) -> None:
                if not (STATE / f"ready:{name}").exists():
                    mark(f"ready:{name}", json.dumps({key: value for key, value in groups.items() if value is not None}))

            def relay() -> None:
                for text in child.stdout or ():
                    print(f"[{name}] {text.rstrip()}\n", end="", flush=True)
                    if "output" in ready and (found := re.search(ready["output"], text)):
                        become_ready(found.groupdict())

            for word in words[: words.index("--")]:
                env[word.partition("=")[0]] = expand(word.partition("=")[2])
            if KIT not in env["PYTHONPATH"]:
                env["PYTHONPATH"] += f":{KIT}"
            argv = [expand(word) for word in words[words.index("--") + 1 :]]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            child = subprocess.Popen(argv, env=env, cwd=PLAN["project"], start_new_session=True, **output)  # type: ignore
            children.append(child)
            (reader := threading.Thread(target=relay, daemon=True)).start()
            while child.poll() is None:
                if is_listening(ready["port"]) if "port" in ready else job.get("background") and not ready:
                    become_ready({})
                time.sleep(0.1)
            reader.join(1)
            if child.returncode:
                mark("failed", f"job {name} exited with {child.returncode} on {NODE}")
            else:
                mark(f"done:{name}:{NODE}:{number}")


        def main() -> None:
            signal.signal(signal.SIGTERM, lambda *_: mark("failed", f"{NODE} was stopped"))
            threading.excepthook = lambda crash: mark("failed", f"{NODE} could not start a process: {crash.exc_value}")
            try:
                prepare()
            except OSError as error:
                mark("failed", f"{NODE} could not get ready: {error}")
                mark(f"up:{NODE}", "{}")
            for number, line in enumerate(sys.argv[1:]):
                threading.Thread(target=run, args=(number, line), daemon=True).start()
            deadline = time.monotonic() + PLAN["timeout"]
            foreground = [name for name, job in PLAN["jobs"].items() if not job.get("background")]
            while not (is_success := all(map(has_succeeded, foreground))) and not (STATE / "failed").exists():
                if time.monotonic() > deadline:
                    mark("failed", f"the limit of {PLAN['timeout']:g} s has passed")
                time.sleep(0.1)
            print("every job succeeded" if is_success else (STATE / "failed").read_text(), flush=True)
            for child in children:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGTERM)
                    child.wait(3)
            os._exit(0 if is_success else 1)


        if __name__ == "__main__":
            main()
  node1:
    hostname: node1
    command:
      - train NODE_RANK=1 NNODES=2 NPROC_PER_NODE=2 MASTER_ADDR=node0 MASTER_PORT=29500 -- python -m deepspeed.launcher.runner --hostfile /tmp/distlab-train.hostfile --no_ssh --node_rank 1 --master_addr node0 --master_port 29500 train.py --deepspeed_config zero2.json
    user: '0'
    shm_size: 17179869184
    build: *id001
    environment: *id002
    volumes: *id003
    entrypoint: *id004
networks:
  default:
    internal: true
    driver_opts:
      com.docker.network.bridge.inhibit_ipv4: 'true'
volumes:
  state:
    driver_opts:
      type: tmpfs
      device: tmpfs
  shared0: {}
