"""Which rows of a NetCDF file its quality flags mark as good."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError

ICOS_GOOD, ICOS_BAD = ("O", "U", "R"), ("N", "K")
# Not integration_flag, obs_flag or the flags of pollution events, which describe a good sample.
NAMES = ("qcflag", "qc_flag", "flag", "status_flag", "data_flag", "quality_flag", "qc")
ZERO_IS_GOOD = re.compile(r"(?i)(?:status|data|._quality)[ _]flag$")  # OpenGHG, GCWerks and the satellite products
GOOD_WORDS = {"good", "valid", "unflagged", "ok", "pass", "passed", "correct", "accepted"}
DENIALS = {"no", "not", "non", "bad", "invalid", "incorrect"}


def is_good(flag: str) -> bool:
    """NOAA's flags have three characters, of which the first rejects a sample. Those of ICOS are single letters."""
    return flag.startswith(".") or flag in ICOS_GOOD


def is_quality(attributes: Mapping[str, Any]) -> bool:
    """Return whether an ancillary variable judges its values, and does not tell land from sea, say."""
    is_named = str(attributes.get("standard_name")).endswith(("status_flag", "quality_flag"))
    return is_named or bool(_stated_good(attributes))


def good(path: Path, flags: pd.Series, attributes: Mapping[str, Any]) -> pd.Series:
    """Return which rows are good, by what the variable says of its flags or else by its network's rule."""
    name, distinct = str(flags.name), flags.dropna().unique()
    if flags.dtype.kind != "f":
        is_known = (flag in (*ICOS_GOOD, *ICOS_BAD, "-", "") or (len(flag) == 3 and "." in flag) for flag in distinct)
        if name == "qcflag" or all(is_known):
            return flags.isin(list(filter(is_good, distinct))) | (name != "qcflag" and not any(distinct))
    elif stated := _stated_good(attributes):
        return flags.isin(stated)
    elif "flag_values" not in attributes and (ZERO_IS_GOOD.search(name) or not distinct.any()):
        return flags == 0
    shown = [f"{flag:g}" if isinstance(flag, float) else str(flag) for flag in sorted(distinct)[:10]]
    raise InputError(
        f"{path} has the flags {shown} in {name!r}, and does not say which are good. List those of good rows in "
        f"'good_flags', with columns.flag = \"{name}\"."
    )


def _stated_good(attributes: Mapping[str, Any]) -> list[float]:
    """Return the good flags among CF's `flag_values`, or in words such as "0 = unflagged, 1 = flagged"."""
    meanings: list[tuple[Any, str]]
    if "flag_values" in attributes and "flag_meanings" in attributes:
        values = re.findall(r"-?\d+\.?\d*", " ".join(map(str, np.ravel(attributes["flag_values"]))))
        meanings = list(zip(values, str(attributes["flag_meanings"]).split(), strict=False))
    else:
        text = ";".join(str(attributes.get(key, "")) for key in ("flag_meaning", "comment", "description"))
        meanings = re.findall(r"(?<![\w.])(-?\d+) *[=:]? *([A-Za-z][A-Za-z_ ]*)", text)
    words = {float(value): set(re.findall("[a-z]+", meaning.lower())) for value, meaning in meanings}
    return [value for value, own in words.items() if own & GOOD_WORDS and not own & DENIALS]
