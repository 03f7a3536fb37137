"""How the ranks of MPI and DeepSpeed are known: by who started them, and by the variables that they were given."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from distlab.protocol.codes import Identity

_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE")
_HYDRA = ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE")
_DEEPSPEED = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_VARIABLES = dict.fromkeys(("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi", "orterun", "orted"), _OPEN_MPI)
_VARIABLES |= {"prterun": _OPEN_MPI, "prte": _OPEN_MPI, "prted": _OPEN_MPI, "hydra_pmi_proxy": _HYDRA}
_VARIABLES |= {"deepspeed.launcher.launch": _DEEPSPEED}


def program_of(argv: list[str]) -> str:
    """A command's program, or the module that `python -m` runs."""
    program = "".join(argv[:1]).rpartition("/")[2]
    if program.startswith("python") and "-m" in argv[1:3]:
        return "".join(argv[argv.index("-m") + 1 :][:1])
    return program


def starts_ranks(argv: list[str]) -> bool:
    return program_of(argv) in _VARIABLES


def rank_identity(parents_argv: list[str], variables: Mapping[str, str]) -> Identity | None:
    """None for a launcher's other children, such as `ssh`."""
    names = _VARIABLES.get(program_of(parents_argv), ())
    if not names or not all(variables.get(name, "").isdecimal() for name in names):
        return None
    rank, local_rank, world = (int(variables[name]) for name in names)
    return {"role": "rank", "rank": rank, "local_rank": local_rank, "world": world}


def read_words(pid: int, file: str) -> list[str]:
    """A process's "cmdline", or the "environ" with which it started."""
    try:
        with open(f"/proc/{pid}/{file}", "rb") as words:
            return words.read().decode(errors="surrogateescape").rstrip("\0").split("\0")
    except OSError:
        return []


def as_variables(entries: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
