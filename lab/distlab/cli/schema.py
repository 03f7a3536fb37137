"""`distlab schema`."""

from __future__ import annotations

import json


def schema_command() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from distlab.scenario.loading.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
