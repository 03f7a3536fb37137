"""What process 1 of a node's pod becomes."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

from distlab.agent import main as agent


def main(shared: list[str], overlay: dict[str, Any] | None) -> NoReturn:
    if closed := [path for path in shared if not os.access(path, os.W_OK)]:
        sys.exit(f"user {os.getuid()} may not write {closed[0]}; the volume's storage class must allow that")
    if overlay:
        from distlab.runtimes.kubernetes.overlay import lay_over

        try:
            lay_over(**overlay)
        except OSError as error:
            sys.exit(f"its network could not be replaced: {error}")
    agent.main()
