"""A scenario's keys are the study's own, less those that it removes, and with its changes laid over them."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fipsdask import limits
from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.study.settings.values import FILE_NAME

if TYPE_CHECKING:
    from fipsdask.study.settings.schema import Settings

REMOVE = "remove"
OF_THE_RUN = ("output", "workdir", "cluster", "scenarios")

type Keys = dict[str, Any]


class Scenario:
    """The whole settings of a scenario, and the keys in which they differ from the study's."""

    def __init__(self, settings: Settings, changes: str) -> None:
        self.settings, self.changes = settings, changes

    def __repr__(self) -> str:
        return f"<{self.changes}>"


def check_names(scenarios: Any) -> None:
    if not isinstance(scenarios, dict):
        raise InputError("'scenarios' must hold sections with names, such as [scenarios.loose].")
    limits.check(len(scenarios), limits.SCENARIOS, "The count of scenarios", "Divide them among several run files.")
    seen: dict[str, str] = {}
    for name, changes in scenarios.items():
        if not isinstance(name, str) or not FILE_NAME.fullmatch(name) or name.endswith((".", " ")):
            raise InputError(
                f"The scenario {name!r} becomes a folder, so its name must be up to 60 letters, digits, spaces, '_', "
                "'-' and '.', start with a letter or digit, not end in '.' or a space, and not be one that Windows "
                "reserves."
            )
        if (first := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(f"The scenarios {first!r} and {name!r} would share a folder on some systems. Rename one.")
        if not isinstance(changes, dict | Scenario):
            raise InputError(
                f"'scenarios.{name}' must be a section. Put the key under a name, as in [scenarios.loose]."
            )


def keys_of(study: Keys, changes: Keys) -> Keys:
    """Return all the keys of a scenario."""
    if fixed := [key for key in OF_THE_RUN if changes.get(key) is not None]:
        raise InputError(f"{fixed[0]!r} is the same for the whole run, so remove it from the scenario.")
    for path in _removed(changes):
        if path.partition(".")[0] in OF_THE_RUN:
            raise InputError(f"{path!r} is the same for the whole run, so a scenario cannot remove it.")
        study = _without(study, path, "")
    return _merged(study, {key: value for key, value in changes.items() if key != REMOVE})


def advice(fault: str) -> str:
    """Return a sentence on how keys are inherited, for the faults that this can cause."""
    if re.search(r"(observations|footprints)\.files' is missing", fault):
        return " A scenario's list, such as [[observations]], replaces the whole list, and so needs all of its keys."
    if re.search(r"(?i)remove|keep one|one problem|exactly one", fault):
        return ' A scenario inherits the file\'s keys. To drop one, name it in full, as in remove = ["errors.std"].'
    return ""


def described(changes: Keys) -> str:
    """Return what a scenario does, such as "sets gamma; removes sectors.ocean"."""
    changed = list(_paths({key: value for key, value in changes.items() if key != REMOVE}))
    parts = {"sets": changed, "removes": _removed(changes)}
    return "; ".join(f"{verb} {', '.join(keys)}" for verb, keys in parts.items() if keys) or "changes nothing"


def _paths(keys: Mapping[str, Any]) -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{below}" for below in _paths(value))
        elif value is not None:
            yield str(key)


def _removed(changes: Keys) -> list[str]:
    given = changes.get(REMOVE)
    paths = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise InputError(f"'remove' must list keys in quotes, such as remove = [\"sectors.ocean\"], not {given!r}.")
    return list(dict.fromkeys(paths))


def _merged(own: Any, change: Any) -> Any:
    if not isinstance(own, dict) or not isinstance(change, dict):
        return change
    return own | {key: _merged(own.get(key), value) for key, value in change.items() if value is not None}


def _without(keys: Keys, path: str, above: str) -> Keys:
    """Return the keys less one. Names may hold dots, so the path is matched against the names that are there."""
    if keys.get(path) is not None:
        return {key: value for key, value in keys.items() if key != path}
    for key in sorted(keys, key=lambda key: -len(str(key))):
        if path.startswith(f"{key}.") and isinstance(keys[key], list):
            raise InputError(f"'remove' cannot reach into the list {above + key!r}. Give the whole list anew.")
        if path.startswith(f"{key}.") and isinstance(keys[key], dict):
            return keys | {key: _without(keys[key], path.removeprefix(f"{key}."), f"{above}{key}.")}
    known = [f"{above}{key}" for key, value in keys.items() if value is not None]
    raise InputError(f"There is no {above + path!r} to remove. {suggestion(above + path, known)}")
