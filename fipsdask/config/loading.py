"""Read a run file, and word its faults in the file's own terms."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fipsdask.config import schema
from fipsdask.config.values import Section
from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.readers.text import read_text

TOP = "the top of the file, above the first [section]"
SECTIONS: dict[str, tuple[str, type[Section]]] = {
    "": (TOP, schema.RunFile),
    "aggregates": ("[aggregates.NAME]", schema.Aggregate),
    "derived": ("[derived.NAME]", schema.Derived),
    "draws": ("[draws]", schema.Draws),
    "prediction": ("[prediction]", schema.Prediction),
    "checks": ("[checks]", schema.Checks),
    "cross_validation": ("[cross_validation]", schema.CrossValidation),
    "calibration": ("[calibration]", schema.Calibration),
    "cluster": ("[cluster]", schema.Cluster),
}
RULES = {
    "int_type": "must be a whole number",
    "string_type": "must be text in quotes",
    "bool_type": "must be true or false",
    "too_short": "must hold a value",
}


def load(path: Path) -> schema.RunFile:
    """Return a run file's settings, with its paths made absolute."""
    text = read_text(path)
    try:
        return schema.RunFile.model_validate(tomllib.loads(text), context={"folder": path.parent})
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.strip())  # a no-break space, say
        raise InputError(f"{path} is not valid TOML: {error}\n    {visible}") from None
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {_describe(fault)}" for fault in error.errors())) from None


def _describe(fault: Mapping[str, Any]) -> str:
    keys = [part for part in fault["loc"] if isinstance(part, str) and part != "[key]"]
    key, kind, value = ".".join(keys), fault["type"], fault["input"]
    if kind == "extra_forbidden":
        return f"Unknown key {key!r}. {_remedy(keys[-1], keys[0] if len(keys) > 1 else '')}"
    if kind == "missing":
        return f'The key {key!r} is missing. Add {key} = "PATH" at {TOP}.'
    if kind in ("model_type", "dict_type"):
        rule = f"must be a section, {SECTIONS[keys[0]][0]}"
    else:
        rule = RULES.get(kind) or fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if "[key]" in fault["loc"] or (kind == "value_error" and isinstance(value, dict)):
        return f"{key!r} {rule}."
    return f"{key!r} {rule}, not {json.dumps(value, ensure_ascii=False, default=str)}."


def _remedy(key: str, section: str) -> str:
    for place, model in SECTIONS.values():
        if key in model.model_fields:
            return f"It belongs {'at' if place == TOP else 'under'} {place}."
    return suggestion(key, SECTIONS[section][1].model_fields)
