"""Read a run file, and word its faults in the file's own terms."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import ValidationError

from fipsdask.errors import InputError, prefixed
from fipsdask.model.names import suggestion
from fipsdask.readers.tables.encoding import read_text
from fipsdask.study.settings import scenarios, schema
from fipsdask.study.settings.values import Section, plain

TOP = "the top of the file, above the first [section]"
TYPE_TAG = re.compile(r"str|int|float|.*\[.*\]")  # where pydantic names one of a key's several types
SECRET = re.compile(r"(?<=\w\w:/).*[@?#:].*")  # the rest of a URL that may hold credentials, which is never quoted
LONGEST_QUOTE = 200  # characters of a faulty value
RULES = {
    "int_type": "must be a whole number",
    "string_type": "must be text in quotes",
    "bool_type": "must be true or false",
    "too_short": "must hold a value",
}


def load(path: Path, cluster: str | None = None, address: str | None = None) -> schema.RunFile:
    """Return a run file's settings, with its paths made absolute. A kind of cluster or an address replaces its own."""
    return placed(read(schema.RunFile, path), cluster, address)


def placed(settings: schema.RunFile, cluster: str | None = None, address: str | None = None) -> schema.RunFile:
    return settings.model_copy(update={"cluster": settings.cluster.placed(cluster, address)})


def read[S: Section](kind: type[S], path: Path) -> S:
    text = read_text(path)
    try:
        return checked(kind, tomllib.loads(text), f"{path}: ", folder=path.parent, text=text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.strip())  # a no-break space, say
        raise InputError(f"{path} is not valid TOML: {error}\n    {SECRET.sub('/...', visible)}") from None


def checked[S: Section](kind: type[S], keys: Any, prefix: str = "", **context: Any) -> S:
    """Return a section, or all settings, from their keys. The `context` has the `folder` that paths count from."""
    keys = plain(keys)
    named = keys.pop("scenarios", None) if issubclass(kind, schema.Settings) and isinstance(keys, dict) else None
    try:
        found = kind.model_validate(keys, context=context)
    except ValidationError as error:
        raise refusal(kind, error, prefix) from None
    if named is None:
        return found
    with prefixed(prefix):
        scenarios.check_names(named)
    assert isinstance(found, schema.Settings)
    each = {name: _scenario(name, changes, keys, found, prefix, context) for name, changes in named.items()}
    return found.model_copy(update={"scenarios": each})


def _scenario(
    name: str, changes: Any, keys: dict[str, Any], main: schema.Settings, prefix: str, context: dict[str, Any]
) -> scenarios.Scenario:
    """Check a scenario's `changes` to the `keys` of the `main` problem."""
    if isinstance(changes, scenarios.Scenario):
        return changes
    prefix += f"In [scenarios.{name}]: "
    with prefixed(prefix):
        merged = scenarios.keys_of(keys, changes)
    try:
        found = checked(type(main), merged, prefix, **context)
    except InputError as error:
        raise InputError(f"{error}{scenarios.advice(str(error))}") from None
    if found.source != main.source:
        raise InputError(f"{prefix}It must give its problem by {main.source!r} too, and not by {found.source!r}.")
    found._scenario = name
    return scenarios.Scenario(found, scenarios.described(changes))


def refusal(kind: Any, error: ValidationError, prefix: str = "") -> InputError:
    above = next((title.split(".") for title, own in SECTIONS.items() if title and own is kind), [])
    faults = dict.fromkeys(_describe({**fault, "loc": (*above, *fault["loc"])}) for fault in error.errors())
    return InputError("\n".join(prefix + fault for fault in faults))


def _sections(model: type[Section], title: str = "") -> dict[str, type[Section]]:
    """Return every section by its title, such as "aggregates.NAME"."""
    found = {title: model}
    for key, field in model.model_fields.items():
        name = f"{title}.{key}".lstrip(".") + ".NAME" * (get_origin(field.annotation) is dict)
        for kind in (field.annotation, *get_args(field.annotation)):
            kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
            if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
                found |= _sections(kind, name)
    return found


SECTIONS = _sections(schema.RunFile)


def _title(keys: Sequence[str]) -> str | None:
    """Return the title of the section at some keys, if there is one."""
    named = [*keys[:1], "NAME", *keys[2:]]
    titles = map(".".join, (keys, named, [*named[:3], "NAME"] if len(keys) == 4 else named))
    return next((title for title in titles if title in SECTIONS), None)


def _describe(fault: Mapping[str, Any]) -> str:
    keys = [part for part in fault["loc"] if isinstance(part, str) and not TYPE_TAG.fullmatch(part)]
    key, kind, value = ".".join(keys), fault["type"], fault["input"]
    if kind == "extra_forbidden":
        return f"Unknown key {key!r}. {_remedy(keys[-1], _title(keys[:-1]) or '')}"
    if kind == "missing":
        place = f"under [{'.'.join(keys[:-1])}]" if len(keys) > 1 else f"at {TOP}"
        return f"The key {key!r} is missing. Add {keys[-1]} = ... {place}."
    if kind in ("model_type", "dict_type") and (title := _title(keys)):
        rule = f"must be a section, [{title}]"
    else:
        rule = RULES.get(kind) or fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if "[key]" in fault["loc"] or SECRET.search(str(value)) or (kind == "value_error" and isinstance(value, dict)):
        return f"{repr(key) if key else 'The file'} {rule}."
    typed = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return f"{key!r} {rule}, not {typed[:LONGEST_QUOTE]}{'..' * (len(typed) > LONGEST_QUOTE)}."


def _remedy(key: str, section: str) -> str:
    places = [
        f"under [{title}]" if title else f"at {TOP}"
        for title, model in SECTIONS.items()
        if key in model.model_fields
        and (section.startswith("gases") or not title.startswith("gases") or key == "ratios")
    ]
    return f"It belongs {' or '.join(places[:3])}." if places else suggestion(key, SECTIONS[section].model_fields)
