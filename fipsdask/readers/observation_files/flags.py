"""Which rows of a NetCDF file its quality flags mark as good."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.readers.observation_files.records import Layout, listed
from fipsdask.readers.observation_files.screening import Tally
from fipsdask.readers.observation_files.variables import Variables, attributes

ICOS_GOOD, ICOS_BAD = ("O", "U", "R"), ("N", "K")
# Not integration_flag, obs_flag or the flags of pollution events, which describe a good sample.
KINDS = r"(?:(?:qc|qa|status|data|quality|qual)_?)?flags?|qc"
ZERO_IS_GOOD = re.compile(r"(?i)(?:status|data|._quality)[ _]flag$")  # OpenGHG, GCWerks and the satellite products
GOOD_WORDS = {"good", "valid", "unflagged", "ok", "pass", "passed", "correct", "accepted"}
BAD_WORDS = {"bad", "invalid", "incorrect", "rejected", "fail", "failed"}
DENIALS = {"no", "not", "non", *BAD_WORDS}


def is_good(flag: str) -> bool:
    """NOAA's flags have three characters, of which the first rejects a sample. Those of ICOS are single letters."""
    return flag.startswith(".") or flag in ICOS_GOOD


def screen(table: Variables, tally: Tally, layout: Layout, gas: str | None, judged: str | None = None) -> None:
    """Leave out the rows that any flag of the values rejects. `good_flags` are for the first, or for one `judged`."""
    names = dict.fromkeys([*listed(layout.columns.get("flag")), *_names(table, gas)])
    others = [name for name in names if name != judged]
    if listed(layout.good_flags) and not judged:
        tally.screen(table.path, table.column(others.pop(0), masked=False) if others else None, layout, None)
    for name in others:
        if name not in layout.keep or name == "qcflag":
            tally.keep(_good(table.path, table.column(name, masked=False), attributes(table.variable(name))), "flagged")


def _names(table: Variables, gas: str | None) -> list[str]:
    """Return the flags of all variables, those that are named after the values or their gas, and ancillary ones."""
    own = "|".join(re.escape("_".join(name.split())) for name in (table.value, gas) if name)
    pattern = re.compile(rf"(?i)(?:(?:{own})_)?(?:{KINDS})|(?:{KINDS})_(?:{own})")
    names = [name for name in table.found if pattern.fullmatch("_".join(name.split()))]
    along = set(table.variable(table.value).dimensions)
    names = [name for name in names if not along.isdisjoint(table.variable(name).dimensions or along)]
    names.sort(key=lambda name: name.lower() not in ("qcflag", "qc_flag"))
    for name in table.present(*str(attributes(table.variable(table.value)).get("ancillary_variables")).split()):
        about = attributes(table.variable(name))  # which can also tell land from sea, say
        if str(about.get("standard_name")).endswith(("status_flag", "quality_flag")) or stated_good(about):
            names.append(name)
    return names


def _good(path: Path, flags: pd.Series, about: Mapping[str, Any]) -> pd.Series:
    """Return which rows are good, by what the variable says of its flags or else by its network's rule."""
    name, distinct = str(flags.name), flags.dropna().unique()
    if flags.dtype.kind != "f":
        is_known = (flag in (*ICOS_GOOD, *ICOS_BAD, "-", "") or (len(flag) == 3 and "." in flag) for flag in distinct)
        if name == "qcflag" or all(is_known):
            return flags.isin(list(filter(is_good, distinct))) | (name != "qcflag" and not any(distinct))
    elif stated := stated_good(about):
        return flags.isin(stated)
    elif zero_may_be_good(about) and "flag_values" not in about and (ZERO_IS_GOOD.search(name) or not distinct.any()):
        return flags == 0
    shown = [f"{flag:g}" if isinstance(flag, float) else str(flag) for flag in sorted(distinct)[:10]]
    raise InputError(
        f"{path} has the flags {shown} in {name!r}, and does not say which are good. List those of good rows in "
        f"'good_flags', with columns.flag = \"{name}\"."
    )


def stated_good(about: Mapping[str, Any]) -> list[float]:
    return [value for value, words in _meanings(about).items() if words & GOOD_WORDS and not words & DENIALS]


def zero_may_be_good(about: Mapping[str, Any]) -> bool:
    words = _meanings(about).get(0, set())
    return not words & BAD_WORDS or bool(words & {"no", "not"})


def _meanings(about: Mapping[str, Any]) -> dict[float, set[str]]:
    """Return the words for each flag, from CF's `flag_values` or a text such as "0 = good, 1 = bad" or "good: 0"."""
    text = ";".join(str(about.get(key, "")) for key in ("flag_meaning", "flag_meanings", "comment", "description"))
    pairs: list[Any] = [pair[::-1] for pair in re.findall(r"([A-Za-z][A-Za-z_ ]*)[=:] *(-?\d+)(?![.\d])", text)]
    if "flag_values" in about and "flag_meanings" in about:
        values = re.findall(r"-?\d+\.?\d*", " ".join(map(str, np.ravel(about["flag_values"]))))
        pairs = list(zip(values, str(about["flag_meanings"]).split(), strict=False))
    elif not pairs or pairs[0][1].strip().lower() not in GOOD_WORDS | BAD_WORDS:
        pairs = re.findall(r"(?<![\w.])(-?\d+) *[=:]? *([A-Za-z][A-Za-z_ ]*+)(?![=:] *-?\d)", text)
    return {float(value): set(re.findall("[a-z]+", meaning.lower())) for value, meaning in pairs}
