"""What `distlab explain` answers to a name, or to none."""

from __future__ import annotations

import re

from rich.text import Text

from distlab.base.errors import ScenarioError
from distlab.report.explaining.catalogue import all_checks, checks_reporting, describe, split_kinds
from distlab.report.explaining.kind_text import HOW_TO_READ_EXAMPLES, text_about
from distlab.report.explaining.layout import from_markdown, heading, rows
from distlab.report.explaining.other_names import NOTE_KINDS, REASON_CODES, text_about_other_name
from distlab.scenario.model.declarations import DeclaredCheck, FindingKind
from distlab.scenario.model.problems import brief, nearest
from distlab.scenario.model.registry import installed_checks

_MORE = "`distlab explain KIND` says what a kind means, why it matters, how to fix it and how to accept it."


def answer(typed: str | None, width: int | None) -> list[Text]:
    """Lines to print. `width` is the terminal's, or None for a pipe. Raises ScenarioError for an unknown name."""
    if typed is None:
        return _overview(width)
    installed = installed_checks()
    name = _resolve(typed)
    if name in installed.kinds:
        return _about_kind(installed.kinds[name], width)
    if name in installed.by_name:
        return _about_check(installed.by_name[name], width)
    if name in installed.broken:
        raise ScenarioError(installed.broken[name])
    return from_markdown(text_about_other_name(name), width)


def _spelling(name: str) -> str:
    """Lets pass what comes along when a name is copied from a sentence."""
    return re.sub(r"[_\s]+", "-", name.strip(" \t\n`'\":,.").lower())


def _resolve(typed: str) -> str:
    installed = installed_checks()
    names = [*installed.kinds, *installed.by_name, *installed.broken, *NOTE_KINDS, *REASON_CODES]
    if typed in names:
        return typed
    spelling = _spelling(typed)
    if alike := [name for name in names if _spelling(name) == spelling]:
        return alike[0]
    # Such as "drift", or "mismatch".
    guesses = [name for name in installed.kinds if spelling in _spelling(name).split("-")]
    if not guesses and (close := nearest(spelling, names)):
        guesses = [close]
    suggestion = f"did you mean {' or '.join(map(repr, guesses))}? " if guesses else ""
    raise ScenarioError(f"unknown kind of finding {brief(typed)}; {suggestion}`distlab explain` lists them all")


def _kind_rows(names: list[str], width: int | None) -> list[Text]:
    kinds = installed_checks().kinds
    return rows([(name, kinds[name].meaning) for name in names], max(map(len, kinds)), width)


def _overview(width: int | None) -> list[Text]:
    lines = from_markdown("The kinds of finding, under the check that reports them:", width)
    for check in all_checks():
        own, shared = split_kinds(check)
        if own or shared:
            lines += [Text(), heading(check.name), *_kind_rows(own or shared, width)]
    for why in installed_checks().broken.values():
        lines += [Text(), *from_markdown(why, width)]
    return [*lines, Text(), *from_markdown(_MORE, width)]


def _about_kind(kind: FindingKind, width: int | None) -> list[Text]:
    checks = checks_reporting(kind.name, all_checks())
    text = text_about(kind).replace("\n```diff\n", f"\n{HOW_TO_READ_EXAMPLES}\n\n```diff\n", 1)
    title = f"{kind.name} ({'checks' if len(checks) > 1 else 'check'}: {', '.join(check.name for check in checks)})"
    return [heading(title), Text(), *from_markdown(text, width)]


def _about_check(check: DeclaredCheck, width: int | None) -> list[Text]:
    own, shared = split_kinds(check)
    reports = "It reports these kinds of finding:" if check.kinds else "It reports no kind of finding."
    text = f"{describe(check)}\n\n{_when_it_runs(check)} {reports}"
    lines = [heading(f"The check {check.name}"), Text(), *from_markdown(text, width)]
    if check.kinds:
        lines += [Text(), *_kind_rows([*own, *shared], width), Text(), *from_markdown(_MORE, width)]
    return lines


def _when_it_runs(check: DeclaredCheck) -> str:
    if not check.has_key:
        return "No option turns it on or off."
    if check.is_default:
        return f"It is on unless you pass `--skip {check.name}`."
    if check.is_audited:
        return f"`--check {check.name}` turns it on, and so does `distlab audit`."
    if any(field.is_required() for field in check.Settings.model_fields.values()):
        return f"It runs if the scenario gives its settings under `checks.{check.name}`."
    return f"`--check {check.name}` turns it on."
