"""A scenario's `checks`: for each check that it names, true, false or that check's own settings."""

from __future__ import annotations

from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict, RootModel, SerializationInfo, TypeAdapter, ValidationError

from distlab.scenario.model.declarations import DeclaredCheck
from distlab.scenario.model.invalid import first_problem
from distlab.scenario.model.problems import Problem, brief, unknown
from distlab.scenario.model.registry import installed_checks

Choice = bool | BaseModel


class UnreadSettings(RootModel[Any]):
    """In a stored run: the settings of a check that is not installed here."""

    model_config = ConfigDict(defer_build=True)


def read_choices(given: object, is_stored: bool) -> dict[str, Choice]:
    """Leaves out whatever only repeats a default, so that scenarios which mean the same are equal."""
    if not isinstance(given, dict):
        raise Problem(f"expected a map of keys and values, not {brief(given)}")
    installed = installed_checks()
    known = {name: check for name, check in installed.by_name.items() if check.has_key}
    choices: dict[str, Choice] = {}
    for name, value in given.items():
        if name in known:
            try:
                choice = None if value is None else _read_choice(known[name], value)
            except ValidationError as error:
                problem = first_problem(error, value)
                raise Problem(problem.message, name, *problem.keys) from None
            if choice is not None:
                choices[name] = choice
        elif is_stored:
            choices[name] = value if value is False else UnreadSettings(value)
        elif name in installed.by_name:
            raise Problem("this check is not chosen; `accept` turns its findings into notes", name)
        elif name not in installed.broken:
            raise Problem(unknown("key", name, known), name)
        elif value is not False:
            raise Problem(installed.broken[name], name)
    return {name: choices[name] for name in {**known, **choices} if name in choices}


def takes_a_list(check: DeclaredCheck) -> bool:
    return issubclass(check.Settings, RootModel) and get_origin(check.Settings.model_fields["root"].annotation) is list


def _read_choice(check: DeclaredCheck, value: Any) -> Choice | None:
    model = check.Settings
    is_root = issubclass(model, RootModel)
    if isinstance(value, BaseModel) or value is False:
        pass
    elif takes_a_list(check) and not isinstance(value, bool):
        value = [value] if isinstance(value, str | int | dict) else value
    elif not is_root and not isinstance(value, dict) and (not model.model_fields or isinstance(value, str)):
        value = TypeAdapter(bool).validate_python(value)
    if value is False or (is_root and value == []):
        return False if check.is_default or check.is_audited else None
    if value is True:
        model.model_validate(value if is_root else {})
        return True
    if isinstance(value, dict) and not is_root:
        _refuse_unknown_keys(check, value)
    settings = model.model_validate(value)
    if is_root or settings.model_dump(exclude_defaults=True):
        return settings
    return None if check.is_default else True


def _refuse_unknown_keys(check: DeclaredCheck, given: dict[Any, Any]) -> None:
    """Left to itself, pydantic passes over a key that is misspelled."""
    fields = check.Settings.model_fields
    keys = [field.alias or name for name, field in fields.items()]
    for key in given if check.Settings.model_config.get("extra") is None else ():
        if key not in keys and key not in fields:
            raise Problem(unknown("key", key, keys), check.name, key)


def dump_choices(choices: dict[str, Choice], info: SerializationInfo) -> dict[str, Any]:
    return {
        name: choice
        if isinstance(choice, bool)
        else choice.model_dump(
            mode=info.mode, by_alias=True, exclude_defaults=info.exclude_defaults, exclude_unset=info.exclude_unset
        )
        for name, choice in choices.items()
    }
