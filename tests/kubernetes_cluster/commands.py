"""Runs other programs."""

import subprocess


class CommandError(RuntimeError):
    pass


def run(*argv, **options):
    """Returns what the program printed."""
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    if done.returncode:
        raise CommandError(f"{' '.join(map(str, argv))}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
