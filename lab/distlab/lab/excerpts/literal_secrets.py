"""Masks the secrets that are typed into source code. It goes by their names and shapes, so it cannot find them all."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SHORTEST_VARIABLE = 6
_WORDS = (
    r"(?:token|secret|pass(?:word|wd|phrase)|pwd|credentials?|auth(?:orization)?"
    r"|(?:api|access|secret|private|account|license|auth|wandb)[_-]?key|(?-i:_KEY|_PASS))"
)
# Language models have tokens too.
_NOT_OF_A_MODEL = r"(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)"
_NAME = rf"{_NOT_OF_A_MODEL}{_WORDS}(?:_?\d+|_(?:value|str|string))?"
_QUOTED = (
    r"""[rbuf]{0,2}(?:\"{3}(?s:.{0,5000}?)\"{3}|'{3}(?s:.{0,5000}?)'{3}|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)"""
)
_LITERALS = rf"(?P<secret>{_QUOTED}(?:[ \t]*\+?[ \t]*{_QUOTED})*|\(\s*(?:{_QUOTED}\s*)+)"
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        # token = "...", token: str = "...", {"token": "..."}, environ["TOKEN"] = "..." and token == "..."
        rf"""(?i){_NAME}(?:["']\]?)?[ \t]*(?::[ \t]*[\w|\[\] ]{{1,30}}=|[=!]?=|:)[ \t]*{_LITERALS}""",
        # environ.get("TOKEN", "..."), add_argument("--token", default="...") and getenv("TOKEN") or "..."
        rf"""(?i)(?:get|getenv|setdefault|putenv)\(\s*["'][\w-]{{0,60}}{_NAME}["'](?:,\s*|\)\s*or\s+){_LITERALS}""",
        rf"""(?i)["']--[\w-]{{0,60}}{_NAME}["'],(?:[^()]{{0,200}}?default=|\s*(?=["'][^-])){_LITERALS}""",
        rf"\b(?:login\(\s*(?:key=)?|[aA]uth=?\(\s*{_QUOTED},\s*){_LITERALS}",
        # In a shell or an address: TOKEN=..., --token ... and ?token=...
        rf"(?:(?=[A-Z_])(?i:{_NAME})(?<![a-z])=|[?&]\w{{0,30}}(?i:{_NAME})=|(?<![\w-])--[\w-]{{0,60}}(?i:{_NAME})[ =])"
        r"""(?P<secret>[^\s"'$&;(){}-][^\s"'&;(){},]{3,})(?![\w(])""",
        r"://[^\s/:@]{0,200}:(?P<secret>[^\s/@{$]+)@",
        r"\b(?:Bearer|Basic) (?P<secret>(?=[a-zA-Z]*[\d_.=-])[\w.~+/=-]{8,})",
        r"PRIVATE KEY-----(?P<secret>[\w\s+/=\\\"']{20,})",
        r"\b(?P<secret>(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}"
        r"|(?:sk-|github_pat_|glpat-|xox[abprs]-|AIza|wandb_v1_|pypi-Ag|eyJ)[\w.-]{16,})",
        # A long run of letters and digits is no word. A commit's hash looks the same as a key of Weights & Biases.
        r"(?<![A-Za-z0-9+])(?P<secret>(?=[A-Za-z+]*\d)(?=[\d+]*[A-Za-z])[A-Za-z0-9+]{32,})",
    )
]
_SECRET_VARIABLE = re.compile(rf"(?i){_NAME}$")


def mask_literals(text: str, variables: Mapping[str, str]) -> str:
    """Keeps the ends of lines. `variables` are the caller's, whose secrets may have been pasted in."""
    for name, value in variables.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_VARIABLE and not value.startswith("/"):
            text = text.replace(value, _stars(value))
    for pattern in _SECRETS:
        text = pattern.sub(_masked, text)
    return text


def _masked(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + _stars(found["secret"]) + found.string[end : found.end()]


def _stars(secret: str) -> str:
    """The quotes and the layout stay, so that it still reads as code."""
    return re.sub(r"""[^\s"'(]""", "*", secret)
