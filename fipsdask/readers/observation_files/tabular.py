"""Observations in a text table: CSV files and instrument tables, and the columns of the networks' text formats."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from typing import Any

import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.observation_files import conventions, screening
from fipsdask.readers.observation_files.records import Extras, Layout, Records, listed
from fipsdask.readers.tables import stamps
from fipsdask.readers.tables.cells import BLANKS, Column
from fipsdask.readers.tables.delimited import SEPARATORS, SPACES, TextFile, TextTable
from fipsdask.units import Gas, ratio

WITH_UNITS = re.compile(r"(.*?)(?:\s*[(\[](.+)[)\]]|[ _/]+(pp[mbt]))")  # co2 (ppm), co2 [ppm], co2_ppm or co2/ppm
PLAIN = {
    "time": ("time", "datetime", "timestamp"),
    "date": ("date",),
    "timezone": ("timezone", "time_zone", "tz"),
    "value": ("value",),
    "std": ("std", "stdev"),
    "site": ("site", "station"),
    "height": ("height", "intake_height", "inlet_height"),
    "lat": ("lat", "latitude"),
    "lon": ("lon", "longitude"),
    "flag": ("flag", "qcflag", "qc_flag", "quality_flag", "status_flag"),
    "units": ("units", "unit"),
    "species": ("species",),
}

PARTS = (
    ("year", "yr", "yyyy"),
    ("month", "mon", "mo"),
    ("day", "dy", "dd"),
    ("hour", "hr", "hh"),
    ("minute", "mn", "min"),
    ("second", "sec", "ss"),
)


@dataclass(frozen=True)
class Dialect:
    """What a format, or the header of a file in it, says of its table."""

    names: Mapping[str, Sequence[str]]  # for each role, the names that its column can have
    parts: Sequence[Sequence[str]] = PARTS  # likewise for the year, the month, ..
    is_good: Callable[[str], bool] | None = None
    stated: Mapping[str, Any] = field(default_factory=dict)  # for roles that have no column, and stamp and timezone
    seconds: float = 1.0  # in one unit of the column of durations
    uniform: Sequence[str] = ()  # columns in which the good rows must not differ


def read_csv(file: TextFile, layout: Layout) -> Records:
    # Without a column "value", that of the gas serves. Errors and flags can be named after the values.
    values = listed(layout.columns.get("value")) or ["value", *listed(layout.species)]
    own = {role: [f"{value}_{name}" for value in values for name in PLAIN[role]] for role in ("std", "flag")}
    dialect = Dialect({**PLAIN, "value": values, **{role: (*PLAIN[role], *names) for role, names in own.items()}})
    given = [*chain(*map(listed, layout.columns.values())), *layout.keep]
    usual = [*chain(*PLAIN.values(), values, *dialect.parts)]
    if (table := file.search(given, usual, SEPARATORS + SPACES, _find)) is None:
        raise InputError(
            f"{file.path} has no header that names columns of times and values. Head them 'time' and 'value', or give "
            'their names, like columns = {time = "date", value = "co2"}.'
        )
    return read_table(table, dialect, layout)


def read_table(table: TextTable, dialect: Dialect, layout: Layout) -> Records:
    path, roles = table.path, _roles(table, dialect, layout)
    keep = {_require(name, table): wanted for name, wanted in layout.keep.items()}
    used = list(dict.fromkeys(chain(*roles.values(), keep, dialect.uniform)))
    others = (name for name in table.header if name not in used and table.header.count(name) == 1)
    clocks = list(filter(stamps.CLOCK_NAME.search, others))
    extras = {name: own for name in layout.extras if (own := _with_any_units(name, table.header))}
    columns = table.columns(list(dict.fromkeys([*used, *clocks, *extras.values()])))
    if "date" in roles and columns[roles["time"][0]].cells.str.fullmatch(stamps.TIME_OF_DAY).any():
        roles["time"] = [*roles["date"], *roles["time"]]
    tally = screening.Tally(columns[roles["value"][0]].cells.index)

    def column(name: str) -> Column:
        return replace(columns[name], cells=columns[name].cells.reindex(tally.rows))

    def numbers(name: str) -> pd.Series:
        return column(name).numbers([*BLANKS, *listed(layout.missing)])

    for name, wanted in keep.items():
        tally.select(name, columns[name].cells, wanted)
    if "species" in roles and layout.species:
        tally.keep(~_are_other_gases(column(roles["species"][0]), layout.species), "other gas")
    flags = columns[roles["flag"][0]].cells if "flag" in roles else None
    tally.screen(path, flags, layout, dialect.is_good)
    value = screening.unfilled(numbers(roles["value"][0]), layout)
    tally.keep(value.notna(), "no value")
    for name in roles["time"]:
        tally.keep(~columns[name].cells.isin(BLANKS), "no time")

    fields = {**dialect.stated, "value": value}
    if "inlet" in roles and "height" not in roles:
        inlets = column(roles["inlet"][0])
        fields["height"] = screening.heights(inlets.cells)
        if inlets.name not in keep and fields["height"].notna().any():  # such as a laboratory's window
            tally.keep(fields["height"].notna(), "inlet of no stated height")
        elif inlets.name not in keep:
            _single(inlets)
    for name in dialect.uniform:
        _single(column(name))
    fields["units"] = _units(roles["value"][0]) or fields.get("units")
    fields["species"] = fields.get("species") or conventions.gas_in(roles["value"][0])
    fields |= {
        role: _single(column(roles[role][0])) or fields.get(role) for role in ("units", "species") if role in roles
    }
    fields |= {role: numbers(roles[role][0]) for role in screening.RANGES if role in roles}
    further = {name: (numbers(own), _name_and_units(own)[1] or None) for name, own in extras.items()}
    fields["extras"] = Extras(further, table.header)
    if "duration" in roles:
        fields["duration"] = numbers(roles["duration"][0]) * dialect.seconds
    stds = [(numbers(name), _units(name)) for name in roles.get("std", ())]
    fields["std"] = screening.deviations(path, stds, fields.get("units"), layout)
    stamped, zones = list(map(column, roles["time"])), next(map(column, roles.get("timezone", ())), None)
    fields["time"] = stamps.times(stamped, layout.time_format, fields.get("timezone") or layout.timezone, zones)
    if "end" in roles:
        ends = stamps.times([column(roles["end"][0])], layout.time_format, fields.get("timezone"), None)
        fields["duration"] = (ends - fields["time"]).dt.total_seconds()
    if clocks and stamps.are_dates(stamped):
        keys = [column(name).cells for name in roles.get("site", ())] if "time" in layout.columns else None
        stamps.check_clocks(fields["time"], roles["time"], map(column, clocks), keys)
    if "site" in roles:
        sites = column(roles["site"][0])
        sites.refuse(
            (sites.cells == "") & (not layout.site), "names no site. Fill it in, or give one 'site' for all rows"
        )
        fields["site"] = sites.groups()
    return screening.records(path, tally, fields, layout)


def _roles(table: TextTable, dialect: Dialect, layout: Layout) -> dict[str, list[str]]:
    """Return the columns of each role that has any. Only time and std can have several."""

    def present(names: Sequence[str]) -> list[str]:
        return [found for name in names if (found := _find(name, table.header)) and found not in taken]

    given = {role: [_require(name, table) for name in listed(names)] for role, names in layout.columns.items()}
    taken = set(chain(*given.values()))
    roles = {role: present(names)[: None if role == "std" else 1] for role, names in dialect.names.items()}
    parts = [found[0] for found in takewhile(bool, map(present, dialect.parts))]
    if len(parts) > 4 and parts[4].casefold() == "min":
        hour, minute, *maximum = map(table.header.index, [*parts[3:5], *present(["max"])])
        if abs(hour - minute) != 1 or minute + 1 in maximum:  # a minimum
            parts = parts[:4]
    if not roles.get("time"):
        roles["time"] = parts if len(parts) >= 3 else roles.pop("date", [])
    roles = {role: names for role, names in (roles | given).items() if names}
    for role in ("time", "value"):
        if role not in roles:
            raise InputError(
                f"{table.path} has no column of {role}s among {table.header}. Name it in 'columns', under {role!r}."
            )
    return roles


def _find(name: str, header: Collection[str]) -> str | None:
    """Return the column of this name, which can be followed by units of amount or by an offset from UTC."""
    if found := match(name, set(header)):
        return found
    parted = {own: _name_and_units(own) for own in header}
    alike = [
        own
        for own, (stem, unit) in parted.items()
        if unit and match(name, [stem]) and (unit == "m" or stamps.OFFSET.fullmatch(unit) or ratio(unit, "1"))
    ]
    return alike[0] if len(alike) == 1 else None


def _with_any_units(name: str, header: Collection[str]) -> str | None:
    alike = [own for own in header if match(name, [_name_and_units(own)[0]])]
    return match(name, set(header)) or (alike[0] if len(alike) == 1 else None)


def _require(name: str, table: TextTable) -> str:
    if (found := _find(name, table.header)) is None:
        # All of them, since the nearest to "co2" can be "co2 N", a count.
        raise InputError(f"{table.path} has no column {name!r}. Choose from {table.header}.")
    return found


def _name_and_units(name: str) -> tuple[str, str]:
    found = WITH_UNITS.fullmatch(name)
    return (found[1], found[2] or found[3]) if found else (name, "")


def _units(name: str) -> str | None:
    unit = _name_and_units(name)[1]
    return unit if unit and not unit.isdigit() and ratio(unit, "1") else None


def _are_other_gases(column: Column, species: str) -> pd.Series:
    held = [name for name in column.cells.unique() if name]
    others = [name for name in held if (found := gases.stated(name)) and not Gas(species).is_among(found)]
    if others and others == held:
        raise InputError(f"{column.path} holds {', '.join(held)}, but the species is {species!r}.")
    return column.cells.isin(others)


def _single(column: Column) -> str | None:
    """Return the one thing that a column says, such as one of units."""
    said = column.cells[column.cells != ""]
    if said.empty:
        return None
    first = said.iloc[0]
    column.refuse(said != first, f'differs from {first!r} above. Choose one, like keep = {{{column.name} = "{first}"}}')
    return str(first)
