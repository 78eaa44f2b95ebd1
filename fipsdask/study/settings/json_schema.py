"""The JSON schema of run files, which editors and the manual's list of keys are given."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, NoDefault

from fipsdask.solvers.methods import METHODS
from fipsdask.study.settings.describing import PARAMETERS, as_written
from fipsdask.study.settings.scenarios import OF_THE_RUN, REMOVE
from fipsdask.study.settings.schema import RunFile

type Schema = dict[str, Any]

CHANGED = "Changed"  # starts the names of the sections as a scenario has them
SCENARIO = (
    "The same problem with some keys changed. It may hold any key of the run file except "
    f"{', '.join(f'`{key}`' for key in OF_THE_RUN)}, and inherits those that it does not give."
)
REMOVED = {
    "description": 'Inherited keys to drop, by their full names, such as `"errors.timescale"` or `"sectors.ocean"`.',
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
}


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and a key needs no title beside its name."""

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def get_default_value(self, schema: Any) -> Any:
        default = as_written(schema.get("default"))
        return NoDefault if default is None else default

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def is_instance_schema(self, schema: Any) -> Schema:
        return {"title": schema["cls"].__name__}  # a Scenario, whose keys follow from all the others


def run_file_schema() -> Schema:
    """Return the schema. It checks each key by itself, whereas a run also checks how they go together."""
    schema = RunFile.model_json_schema(schema_generator=_ForToml)
    sections, keys = schema["$defs"], schema["properties"]
    for section in (schema, *sections.values()):
        section["description"] = section["description"].partition(PARAMETERS)[0]
    keys["method"]["enum"] = ["auto", *METHODS]

    changes = {key: _changed(own) for key, own in keys.items() if key not in OF_THE_RUN}
    sections |= {CHANGED + name: _changed(section) for name, section in sections.items()}
    sections["Scenario"] = {
        "description": SCENARIO,
        "type": "object",
        "properties": {REMOVE: REMOVED, **changes},
        "additionalProperties": False,
    }
    keys["scenarios"]["additionalProperties"] = {"$ref": "#/$defs/Scenario"}
    about = {"title": "fipsdask run file", "description": "A problem, the results to compute, and where to run."}
    return {"$schema": _ForToml.schema_dialect, **schema, **about}


def _changed(part: Schema) -> Schema:
    """Return a part of the schema in which no key is required, since a scenario inherits those that it lacks."""
    text = json.dumps(part).replace("#/$defs/", f"#/$defs/{CHANGED}")
    return {key: value for key, value in json.loads(text).items() if key != "required"}


def schema_text() -> str:
    return json.dumps(run_file_schema(), indent=2) + "\n"
