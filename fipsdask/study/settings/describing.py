"""What the types of the settings say of themselves, to `help` and to the JSON schema."""

import inspect
import textwrap
from datetime import timedelta
from typing import Any

from pydantic import BaseModel, GetJsonSchemaHandler, WithJsonSchema
from pydantic.fields import FieldInfo

PARAMETERS = "\n\nParameters\n----------\n"
EXAMPLES = "\n\nExamples\n--------\n"


def written_as(words: str, *types: str) -> WithJsonSchema:
    """Name a kind of value that has a check of its own, and give the JSON types that it is written in."""
    return WithJsonSchema({"title": words, "type": types[0] if len(types) == 1 else list(types)})


class OneOrList:
    """Marks a list for which a single value may stand."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        listed = handler(core)
        return {"anyOf": [listed["items"], listed]}


def as_written(default: Any) -> Any:
    """Return a default as a run file would state it, or None if it is empty or a whole section."""
    if isinstance(default, timedelta):
        return f"{default / timedelta(hours=1):g}h"
    return None if isinstance(default, BaseModel) or default in ([], {}) else default


def with_keys(section: type[BaseModel]) -> str:
    """Return a section's docstring, with its keys as the parameters."""
    about, heading, examples = inspect.cleandoc(section.__doc__ or "").partition(EXAMPLES)
    fields = sorted(section.model_fields.items(), key=lambda pair: not pair[1].is_required())
    keys = "\n".join(_parameter(key, field) for key, field in fields)
    return about + PARAMETERS + keys + heading + examples


def signature_of(section: type[BaseModel]) -> inspect.Signature:
    """Return a section's keys and defaults without their types, whose checks would fill a screen of `help`."""
    keys = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in section.model_fields]
    pairs = zip(keys, section.model_fields.values(), strict=True)
    return inspect.Signature(
        [key if field.is_required() else key.replace(default=field.default) for key, field in pairs]
    )


def _parameter(key: str, field: FieldInfo) -> str:
    if field.is_required():
        need = "required"
    else:
        need = "optional" if (default := as_written(field.default)) is None else f"default {default!r}"
    described = textwrap.fill(field.description or "", 110)
    return f"{key} : {need}\n{textwrap.indent(described, '    ')}"
