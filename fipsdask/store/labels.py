"""Indexes, spaces and labelled values as plain arrays."""

import json
from contextlib import suppress
from datetime import date, timezone
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.space import Space
from fipsdask.store.arrays import Entry
from fipsdask.store.manifest import Reader, Writer


def write_space(writer: Writer, name: str, space: Space) -> list[Entry]:
    return [
        {"block": block, "index": write_index(writer, f"{name}-{k}", index)}
        for k, (block, index) in enumerate(space.blocks.items())
    ]


def read_space(reader: Reader, entries: list[Entry]) -> Space:
    return Space({entry["block"]: read_index(reader, entry["index"]) for entry in entries})


def write_index(writer: Writer, name: str, index: pd.Index) -> Entry:
    if isinstance(index, pd.MultiIndex):
        return {
            "kind": "multi",
            "levels": [write_index(writer, f"{name}-level-{k}", v) for k, v in enumerate(index.levels)],
            "codes": [writer.array(f"{name}-codes-{k}", codes) for k, codes in enumerate(index.codes)],
        }
    return {"name": None if index.name is None else str(index.name)} | _write_flat(writer, name, index)


def _write_flat(writer: Writer, name: str, index: pd.Index) -> Entry:
    match index:
        case pd.RangeIndex():
            return {"kind": "range", "range": [int(index.start), int(index.stop), int(index.step)]}
        case pd.CategoricalIndex():
            categories = write_index(writer, f"{name}-categories", index.categories)
            codes = writer.array(name, index.codes)
            return {
                "kind": "categorical",
                "categories": categories,
                "ordered": index.ordered,
                "values": codes,
            }
        case pd.IntervalIndex():
            ends = {end: write_index(writer, f"{name}-{end}", getattr(index, end)) for end in ("left", "right")}
            return {"kind": "interval", "closed": index.closed} | ends
        case pd.DatetimeIndex():
            zone = None if index.tz is None else _zone_name(index)
            return {
                "kind": "datetime",
                "unit": index.unit,
                "zone": zone,
                "values": writer.array(name, index.asi8),
            }
        case pd.TimedeltaIndex():
            return {"kind": "timedelta", "unit": index.unit, "values": writer.array(name, index.asi8)}
        case pd.PeriodIndex():
            return {"kind": "period", "freq": index.freqstr, "values": writer.array(name, index.asi8)}
    values, kind = index.to_numpy(), "plain"
    if values.dtype.kind == "O" and not (index.inferred_type in ("string", "empty") and not index.hasnans):
        kind, values = "json", np.array([_to_json(value, index.name) for value in values], object)
    return {"kind": kind, "values": writer.array(name, values)}


def _zone_name(times: pd.DatetimeIndex) -> str:
    """Return a name from which pandas makes the same time zone, since a store that cannot be opened is lost."""
    offset = times.tz.utcoffset(None)
    for name in (str(times.tz), *([] if offset is None else [str(timezone(offset))])):
        with suppress(KeyError, ValueError):
            if times[:1].tz_convert(name).tz_localize(None).equals(times[:1].tz_localize(None)):
                return name
    raise InputError(
        f"The level {times.name!r} has the time zone {times.tz}, which has no name that a store can hold. "
        "Convert it to a named one, with tz_convert('Europe/Paris') for instance."
    )


def _to_json(value: Any, level: Any) -> str:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if type(value) is date:
        return json.dumps({"date": value.isoformat()})
    if isinstance(value, bytes):
        return json.dumps({"bytes": value.hex()})
    if isinstance(value, str | int | float | None):
        return json.dumps(value)
    raise InputError(
        f"The level {level!r} has the label {value!r}, and a store cannot hold a {type(value).__name__}. "
        "Convert it to text, a number or a pandas time."
    )


def _from_json(text: str) -> Any:
    match value := json.loads(text):
        case {"date": day}:
            return date.fromisoformat(day)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
    return value


def read_index(reader: Reader, entry: Entry) -> pd.Index:
    if entry["kind"] == "multi":
        levels = [read_index(reader, level) for level in entry["levels"]]
        codes = [reader.array(column) for column in entry["codes"]]
        return pd.MultiIndex(levels, codes, names=[level.name for level in levels], verify_integrity=False)
    return _read_flat(reader, entry).rename(entry["name"])


def _read_flat(reader: Reader, entry: Entry) -> pd.Index:
    if entry["kind"] == "range":
        return pd.RangeIndex(*entry["range"])
    if entry["kind"] == "interval":
        left, right = read_index(reader, entry["left"]), read_index(reader, entry["right"])
        return pd.IntervalIndex.from_arrays(left, right, entry["closed"])
    values = reader.array(entry["values"])
    match entry["kind"]:
        case "categorical":
            categories = read_index(reader, entry["categories"])
            return pd.CategoricalIndex(pd.Categorical.from_codes(values, categories, entry["ordered"]))
        case "datetime":
            times = pd.DatetimeIndex(values.view(f"M8[{entry['unit']}]"))
            return times if entry["zone"] is None else times.tz_localize("UTC").tz_convert(entry["zone"])
        case "timedelta":
            return pd.TimedeltaIndex(values.view(f"m8[{entry['unit']}]"))
        case "period":
            return pd.PeriodIndex.from_ordinals(values, freq=entry["freq"])
        case "json":
            return pd.Index([_from_json(text) for text in values], dtype=object)
    return pd.Index(values)


def write_series(writer: Writer, name: str, series: pd.Series) -> Entry:
    index = write_index(writer, f"{name}-index", series.index)
    return {"index": index, "values": write_index(writer, name, pd.Index(series))}


def read_series(reader: Reader, entry: Entry) -> pd.Series:
    return pd.Series(read_index(reader, entry["values"]), read_index(reader, entry["index"]))
