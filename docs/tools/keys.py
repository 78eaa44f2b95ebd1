"""Write docs/keys.md from the typed settings. Run `python docs/tools/keys.py` after you change one."""

import json
from pathlib import Path

from fipsdask.study.settings.json_schema import run_file_schema

PAGE = Path(__file__).parents[1] / "keys.md"
INTRODUCTION = """\
<!-- Written by docs/tools/keys.py from fipsdask/study/settings. Make your changes there. -->

# Every key of the run file

Look here for what a key means, what it takes, and what holds if you leave it out. For a first run file,
begin with [From footprints to totals](files.md). A [Study](study.md) takes the same keys in Python, and
[your editor can show them](run-file.md#help-in-your-editor) as you type.

A heading such as `[sectors.NAME]` is a section whose name you choose. A heading in double brackets may be repeated.

```toml
output = "result"  # a key at the top of the file

[sectors.farms]    # a section, and two of its keys
files = "farms.nc"
std = "50%"
```

| kind of value | how to write it |
|---|---|
| a path | It counts from the folder of the run file. An [`s3://` URL](object-storage.md) serves too. |
| a file, folder or pattern | A path that may hold `*` or `**`. It must find a file. |
| a time | In UTC, as `2024-01-31` or `2024-01-31T12:00:00`. |
| a length of time | `"30min"`, `"1h30min"`, `"6h"`, `"7D"`, `"1 month"` or `"MS"`, `"QS"`, `"1 year"` or `"YS"`. |
| an amount | A number with its unit, as `"2 ppm"`, `"100km"` or `"1 umol/m2/s"`. A share is `"50%"` or `0.5`. |
| a size | An amount of memory, as `"2GB"`. |
| a table | Values by name, as `{ TAC = "1950 ppb", MHD = "1930 ppb" }`. |

Counts, sizes and lengths of time have [limits](limits.md).
"""
# The sections in the order of the page, by the page that explains their use. Any others follow.
GUIDES = {
    "footprints.md": "Footprints",
    "observations.md": "Observations",
    "files.md": "State Background BackgroundSeries Boundary Offsets",
    "inventories.md": "Sector Std Totals",
    "choosing-data.md": "Errors Filter Validation",
    "gases.md": "FurtherGas Ratio",
    "imi.md": "Imi",
    "assembled.md": "Matrices Regression",
    "unknowns.md": "UnknownFactor UnknownScale",
    "run-file.md": "Aggregate Derived DrawSettings Prediction",
    "checks.md": "Checks CrossValidation Calibration",
    "network-design.md": "Worth Resolution",
    "scenarios.md": "Scenario",
    "report.md": "Units Figures",
    "clusters.md": "Cluster",
}
WORDS = {"string": "text", "number": "a number", "integer": "a whole number", "boolean": "`true` or `false`"}
BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


def page():
    schema = run_file_schema()
    sections, guides = schema["$defs"], {name: guide for guide, names in GUIDES.items() for name in names.split()}
    scenario = sections["Scenario"]
    scenario["properties"] = {"remove": scenario["properties"]["remove"]}  # its other keys are the file's own
    headings = headings_of(schema) | {"UnknownFactor": "An unknown factor", "UnknownScale": "An unknown scale"}
    parts = [INTRODUCTION, f"## The top of the file\n\n{table(schema, headings)}"]
    for name in dict.fromkeys([*guides, *headings]):
        about = sections[name]["description"]
        if guide := guides.get(name):
            about += f"\n\n[The guide]({guide}) shows how to use these keys."
        parts.append(f"## {headings[name]}\n\n{about}\n\n{table(sections[name], headings)}")
    return "\n".join(parts)


def headings_of(schema):
    """Return each section's heading, from the shortest way to it."""
    found, waiting = {}, [("", schema)]
    for above, section in waiting:
        for key, value in section["properties"].items():
            for name, is_named, is_repeated in sections_in(value):
                if name not in found:
                    title = above + key + ".NAME" * is_named
                    found[name] = f"`[[{title}]]`" if is_repeated else f"`[{title}]`"
                    waiting.append((f"{title}.", schema["$defs"][name]))
    return found


def sections_in(value, is_named=False):
    """Yield the sections that a key takes, and whether each has a name of the user's, or may be repeated."""
    choices = value.get("anyOf", [value])
    for choice in choices:
        if "$ref" in choice:
            yield choice["$ref"].rpartition("/")[2], is_named, any(own.get("items") == choice for own in choices)
        elif isinstance(choice.get("additionalProperties"), dict):
            yield from sections_in(choice["additionalProperties"], is_named=True)


def table(section, headings):
    rows = ["| key | takes | meaning |", "|---|---|---|"]
    required = section.get("required", [])
    for key, value in sorted(section["properties"].items(), key=lambda pair: pair[0] not in required):
        meaning = " ".join(value["description"].split())
        if key in required:
            meaning = f"**Required.** {meaning}"
        elif "default" in value:
            meaning += f" The default is `{json.dumps(value['default'])}`."
        rows.append(f"| `{key}` | {takes(value, headings)} | {meaning} |")
    return "\n".join(rows) + "\n"


def takes(value, headings):
    """Return in words what a part of the schema accepts."""
    if "$ref" in value:
        heading = headings[value["$ref"].rpartition("/")[2]]
        anchor = "".join(c for c in heading.lower().replace(" ", "-") if c.isalnum() or c in "-_")
        return f"[{heading.replace('An ', 'an ')}](#{anchor})"
    if choices := value.get("anyOf"):
        single = [own for own in choices if own.get("items") not in choices]
        words = " or ".join(takes(own, headings) for own in single)
        return words if single == choices or "[[" in words else f"{words}, or a list"
    if allowed := value.get("enum", [value["const"]] if "const" in value else []):
        *first, last = (f"`{json.dumps(own)}`" for own in allowed)
        return f"{', '.join(first)} or {last}" if first else last
    if "title" in value:
        return value["title"]
    if value["type"] == "array":
        return f"a list of {value['maxItems']} numbers" if "maxItems" in value else "a list"
    if value["type"] == "object":
        inner = value.get("additionalProperties")
        return takes(inner, headings) if isinstance(inner, dict) and "$ref" in inner else "a table"
    bounds = " and ".join(f"{BOUNDS[key]} {value[key]:g}" for key in BOUNDS if key in value)
    return WORDS[value["type"]] + f", {bounds}" * bool(bounds)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
