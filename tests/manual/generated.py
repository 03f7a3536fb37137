"""The parts of the manual that come from the code.

A page asks for one with the lines `<!-- generated: NAME -->` and `<!-- end generated -->`. What lies between them is
replaced.
"""

import ast
import inspect
import itertools
import re
from functools import cache

import typer
from distlab.checks.training import older_replicas
from distlab.cli.app import build_app
from distlab.protocol import audit, events, resume
from distlab.report.explaining.manual import as_markdown

EVENT_MODULES = {
    "Events of every run": (events,),
    "Events of an audit": (audit,),
    "Events of single checks": (resume, older_replicas),
}
_BLOCK = re.compile(r"^(<!-- generated: ([^\n]+) -->\n).*?^(<!-- end generated -->)$", re.DOTALL | re.MULTILINE)


def regenerated(page):
    return _BLOCK.sub(lambda block: f"{block[1]}\n{_part(block[2]).strip()}\n\n{block[3]}", page)


def _part(name):
    if name.startswith("command "):
        return _command(name.removeprefix("command "))
    parts = {
        "commands": _commands,
        "scenario options": _scenario_options,
        "global options": _global_options,
        "events": _events,
        "findings": as_markdown,
    }
    return parts[name]()


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


@cache
def application():
    return typer.main.get_command(build_app())


def _commands():
    return "The commands are " + ", ".join(f"[`{name}`](#{name})" for name in application().commands) + "."


def _scenario_options():
    """Without their defaults, which are those of the scenario keys."""
    table = _option_table(each for each in _scenario_parameters() if each.name != "source")
    return re.sub(r" Default: \w+\.", "", table)


def _scenario_parameters():
    """`matrix` takes these and no others."""
    return [each for each in application().commands["matrix"].params if each.name != "debug"]


def _global_options():
    debug = [each for each in application().commands["matrix"].params if each.name == "debug"]
    own = _option_table(application().params)
    return f"Every command takes:\n\n{_option_table(debug)}\n\n`distlab` by itself takes:\n\n{own}"


def _command(name):
    command = application().commands[name]
    if inner := getattr(command, "commands", None):
        return "\n\n".join([_usage(f"{name} {'|'.join(inner)} ..."), command.help])
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    paragraphs = [_usage(" ".join([name, "[OPTIONS]", *arguments]))]
    # The usual exit statuses have a section of their own.
    usual_statuses = application().commands["run"].help.split("\n\n")[-1]
    paragraphs += [each for each in command.help.split("\n\n") if each != usual_statuses]

    own = [each for each in command.params if each.name != "debug" and each.help]
    shared = {"the [scenario options](#scenario-options)": _scenario_parameters()}
    if name != "run":
        shared = {"all options of [`run`](#run)": application().commands["run"].params} | shared
    taken = []
    for words, parameters in shared.items():
        keys = {_key(each) for each in parameters if each.name != "debug"}
        if keys <= set(map(_key, own)):
            own = [each for each in own if _key(each) not in keys]
            taken.append(words)
    of_run = set(map(_key, application().commands["run"].params))
    if name != "run" and (alike := [each for each in own if _key(each) in of_run]):
        own = [each for each in own if each not in alike]
        taken.append(", ".join(f"`{each.opts[0]}`" for each in alike) + " as for [`run`](#run)")
    if taken:
        paragraphs.append(f"It takes {', '.join(taken)}{', and these:' if own else '.'}")
    return "\n\n".join(paragraphs + [_option_table(own)] * bool(own))


def _usage(words):
    return f"```text\ndistlab {words}\n```"


def _key(parameter):
    return parameter.name, parameter.help


def _option_table(parameters):
    return _table(["option", "meaning"], [[_spelling(each), _meaning(each)] for each in parameters])


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar}`"
    value = f" {parameter.metavar}" if parameter.metavar else ""
    return ", ".join(f"`{flag}{value}`" for flag in (*parameter.opts, *parameter.secondary_opts))


def _meaning(parameter):
    text = re.sub(r"\[default: (.*)\]", r"Default: \1.", parameter.help)
    if parameter.default not in (None, False):
        text += f" Default: {parameter.default}."
    return text + " Repeatable." * parameter.multiple


def _events():
    sections = []
    for title, modules in EVENT_MODULES.items():
        sections.append(f"## {title}")
        for module in modules:
            classes = [each for each in ast.parse(inspect.getsource(module)).body if isinstance(each, ast.ClassDef)]
            sections += [_event(getattr(module, each.name), each) for each in classes if is_event(module, each.name)]
    return "\n\n".join(sections)


def is_event(module, name):
    kind = getattr(module, name)
    return issubclass(kind, events.Event) and kind not in (events.Event, events.ProcessEvent)


def _event(kind, definition):
    base = kind.__base__
    origin = {events.Event: "", events.ProcessEvent: ", with `process`"}
    extends = origin.get(base, f", with the fields of `{base.__name__}`")
    fields = []
    for statement, following in itertools.pairwise([*definition.body, None]):
        if isinstance(statement, ast.AnnAssign):
            meaning = f": {' '.join(following.value.value.split())}" if isinstance(following, ast.Expr) else ""
            fields.append(f"- `{ast.unparse(statement.target)}` (`{ast.unparse(statement.annotation)}`){meaning}")
    paragraphs = [f"### {kind.__name__}", ast.get_docstring(definition), f"Stored as `{kind.TAG}`{extends}."]
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(fields)]))
