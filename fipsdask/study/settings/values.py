"""The kinds of value that a run file holds, each with its check."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import numpy as np
from dask.utils import parse_bytes
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
lazy import pandas as pd

from fipsdask import durations, limits
from fipsdask.durations import Months
from fipsdask.readers.bucket import BucketFile
from fipsdask.readers.paths import as_path
from fipsdask.runtime.places import Store, is_url, locate
from fipsdask.runtime.s3 import S3Path
from fipsdask.study.settings.describing import OneOrList, signature_of, with_keys, written_as
lazy from fipsdask.problem import Problem
lazy from fipsdask.study.settings import loading

FILE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .-]{0,59}", re.IGNORECASE)
LEAST_MEMORY = 1e6  # less is a number whose unit was forgotten

T = TypeVar("T")


class InMemory:
    """An object that stands where a key names files. `objects.py` writes it to one before anything is read."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __repr__(self) -> str:
        return f"<{type(self.data).__name__}>"


if TYPE_CHECKING:  # pydantic has no public name for it
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _Worded(ModelMetaclass):
    """Gives a section that is made in Python the same errors as one in a run file."""

    def __call__(cls, **keys: Any) -> Any:
        try:
            return super().__call__(**keys)
        except ValidationError as error:
            raise loading.refusal(cls, error) from None


class Section(BaseModel, metaclass=_Worded):
    """Some keys of a run file. The docstring below each key describes it for `help`, the manual and editors."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.__doc__, cls.__signature__ = with_keys(cls), signature_of(cls)

    @model_validator(mode="before")
    @classmethod
    def _as_in_toml(cls, given: Any) -> Any:
        keys = plain(given)
        return {key: value for key, value in keys.items() if value is not None} if isinstance(keys, dict) else keys


def plain(value: Any) -> Any:
    """Return Python's values as TOML has them. A section becomes its keys, so that its paths find their folder."""
    if isinstance(value, Section):
        value = {key: own for key, own in value if key in value.model_fields_set}
    if _is_labelled(value) or isinstance(value, np.timedelta64):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(own) for key, own in value.items()}
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        return (value.astype("M8[us]") if value.dtype.kind == "M" else value).item()
    is_listed = isinstance(value, list | tuple | range | Iterator) or hasattr(type(value), "tolist")
    return list(map(plain, value)) if is_listed else value


def spelled_out(value: object) -> object:
    """Return each key's value, and whether it was given: one that was left out can be taken from a user's files."""
    if isinstance(value, BaseModel):
        return [[key, key in value.model_fields_set, spelled_out(own)] for key, own in value]
    if isinstance(value, dict):
        return [[key, spelled_out(own)] for key, own in value.items()]
    return list(map(spelled_out, value)) if isinstance(value, list) else repr(value)


def _is_labelled(value: Any) -> bool:
    """Whether a value is a table or an array of pandas or xarray, which are slow to import."""
    return hasattr(type(value), "to_xarray") or hasattr(type(value), "to_dataframe")


def _pattern(value: Any, info: ValidationInfo) -> Path:
    """Paths count from the study's folder. In a section that is made alone, they stay as they are."""
    if isinstance(value, BucketFile | S3Path):
        return as_path(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or not text.isprintable():
        raise ValueError("must be a path in quotes, with / between its folders")
    if is_url(text):
        return as_path(_located(text))
    return (Path(info.context["folder"]).resolve() if info.context else Path()) / Path(text).expanduser()


def _place(value: Any, info: ValidationInfo) -> Path:
    return _pattern(value, info).resolve() if info.context else _pattern(value, info)


def _or_object(as_path: Callable[[Any, ValidationInfo], Path]) -> PlainValidator:
    def check(value: Any, info: ValidationInfo) -> Path | InMemory:
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if isinstance(value, InMemory):
            return value
        return InMemory(value) if _is_labelled(value) else as_path(value, info)

    return PlainValidator(check)


def _store(value: Any, info: ValidationInfo) -> Path | str | InMemory:
    if isinstance(value, InMemory):
        return value
    if not isinstance(value, str | os.PathLike) and isinstance(value, Problem):
        return InMemory(value)
    if not isinstance(value, str) or not is_url(value):
        return _place(value, info)
    return str(_located(value))


def _folder(value: Any, info: ValidationInfo) -> Store:
    """Return a place to write to."""
    found: Path | BucketFile = _place(value, info)
    return found.place if isinstance(found, BucketFile) else found


def _file_here(value: Any, info: ValidationInfo) -> Path:
    if isinstance(found := _folder(value, info), S3Path):
        raise ValueError("must be a path on a file system rather than a URL")
    return found


def _located(url: str) -> Store:
    try:
        return locate(url)
    except ValueError as error:
        raise ValueError(f"cannot be used. {str(error).removesuffix('.')}") from None


def _frequency(value: Any) -> Any:
    """Beside lengths of time, a table can follow those calendars of pandas that are none, such as "ME" or "W-SUN"."""
    try:
        return durations.step(value)
    except ValueError:
        with suppress(ValueError, TypeError, OverflowError):
            offset = pd.tseries.frequencies.to_offset(value)
            is_length = isinstance(offset, pd.offsets.Tick | pd.offsets.Day)
            if not is_length and offset.n > 0 and (pd.Timestamp(0, unit="s") + offset).year <= 1970 + limits.YEARS:
                return offset
        raise


def _time(value: Any) -> datetime:
    try:
        time = datetime.fromisoformat(str(value).strip() if isinstance(value, str | date) else "")
    except ValueError:
        raise ValueError("must be a time in UTC, such as 2024-01-31 or 2024-01-31T12:00:00") from None
    if not limits.FIRST_YEAR <= time.year <= limits.LAST_YEAR:
        raise ValueError(f"must lie in the years {limits.FIRST_YEAR} to {limits.LAST_YEAR}")
    return time if time.tzinfo is None else time.astimezone(UTC).replace(tzinfo=None)


def _amount(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or str(value).lstrip().startswith("-"):
        raise ValueError('must be a number, or a number with its unit in quotes such as "2 ppm", and not negative')
    return value if isinstance(value, str) else float(value)


def signed_amount(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise ValueError('must be a number, or a number with its unit in quotes such as "200 m" or "20%"')
    return value if isinstance(value, str) else float(value)


def _box(sides: list[float]) -> list[float]:
    if sides[0] >= sides[1] or sides[2] >= sides[3]:
        raise ValueError("must be [south, north, west, east]; past the date line, write 190 for -170")
    return sides


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("must list each value once")
    return values


def _as_bytes(value: Any) -> float:
    try:
        size = parse_bytes(value) if re.match(r"\s*[\d.]", str(value)) else 0
    except ValueError, OverflowError:
        size = 0
    if size < LEAST_MEMORY:
        raise ValueError('must be a size with its unit, such as "2GB" or "1.5GB"')
    if size > limits.MEMORY:
        raise ValueError(f"must be at most {limits.MEMORY / 1e12:g} TB")
    return float(size)


def at_most(most: int) -> AfterValidator:
    """Return the check of a limit on a number, or on the length of a list."""

    def check(value: Any) -> Any:
        if isinstance(value, list) and len(value) > most:
            raise ValueError(f"must list at most {most:,} values")
        if not isinstance(value, list) and value > most:
            raise ValueError(f"must be at most {most:,}")
        return value

    return AfterValidator(check)


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("must lie between 0 and 1, such as 0.975 for 97.5%")
    return value


def _file_name(name: str) -> str:
    if not FILE_NAME.fullmatch(name):
        raise ValueError(
            "becomes a file's name, so it must be up to 60 letters, digits, spaces, '_', '-' and '.', "
            "start with a letter or digit, and not be a name that Windows reserves"
        )
    return name


@dataclass(frozen=True)
class Selection:
    """The rows of the quantity named `of` that have the given label in each level of `where`."""

    of: str
    where: Mapping[str, str | float | date]


def _rows(value: Any) -> Selection:
    if isinstance(value, Selection):
        return value
    where = dict(value) if isinstance(value, dict) else {"of": value}
    of = where.pop("of", None)
    if not isinstance(of, str) or not all(isinstance(label, str | int | float | date) for label in where.values()):
        raise ValueError('must be a name in quotes, or a name and labels such as { of = "regions", region = "North" }')
    return Selection(of, where)


def _terms(value: Any) -> tuple[Selection, ...]:
    if not (terms := tuple(map(_rows, value if isinstance(value, list | tuple) else [value]))):
        raise ValueError('must name a quantity, or list several, such as ["farms", "waste"]')
    return terms


def _two_rows(value: Any) -> tuple[Selection, Selection]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError('must list two quantities, such as ["after", "before"]')
    return _rows(value[0]), _rows(value[1])


PATH = written_as("a path", "string")
PATTERN = written_as("a file, folder or pattern", "string")
LENGTH = written_as("a length of time", "string")
AMOUNT = written_as("an amount", "string", "number")
QUANTITY = written_as("a quantity", "string", "object")

Sections = Annotated[list[T], BeforeValidator(_as_list), OneOrList]
"""[name] once, or [[name]] several times."""

Some = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct), OneOrList]
"""One value, or a list of them without repeats."""

Place = Annotated[Path, PlainValidator(_place), PATH]
LocalFile = Annotated[Path, PlainValidator(_file_here), PATH]
Folder = Annotated[Store, PlainValidator(_folder), PATH]
OneFile = Annotated[Path, _or_object(_place), PATH]
StorePlace = Annotated[Path | str | InMemory, PlainValidator(_store), PATH]
"""A folder, the text of an s3:// URL, or a Problem."""

Patterns = Annotated[
    list[Annotated[Path, _or_object(_pattern), PATTERN]], Field(min_length=1), BeforeValidator(_as_list), OneOrList
]
Step = Annotated[timedelta | Months, PlainValidator(durations.step), LENGTH]
Frequency = Annotated[Any, PlainValidator(_frequency), LENGTH]
Duration = Annotated[timedelta, PlainValidator(durations.duration), LENGTH]
Time = Annotated[datetime, PlainValidator(_time), written_as("a time", "string")]
Amount = Annotated[float | str, PlainValidator(_amount), AMOUNT]
Bound = Annotated[float | str, PlainValidator(signed_amount), AMOUNT]
Box = Annotated[list[float], Field(min_length=4, max_length=4), AfterValidator(_box)]
Hours = Annotated[list[Annotated[float, Field(ge=0, le=24)]], Field(min_length=2, max_length=2)]
FileName = Annotated[str, AfterValidator(_file_name)]
Names = Annotated[Sections[str], AfterValidator(_distinct)]
Word = Annotated[T, BeforeValidator(_lowered)]
Stamp = Word[Literal["start", "middle", "end"]]  # where in its interval a time lies
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, AfterValidator(_probability)]
Bytes = Annotated[float, BeforeValidator(_as_bytes), written_as("a size", "string", "number")]
Operand = Annotated[Selection, PlainValidator(_rows), QUANTITY]
Operands = Annotated[
    tuple[Selection, Selection], PlainValidator(_two_rows), written_as("a list of two quantities", "array")
]
Terms = Annotated[tuple[Selection, ...], PlainValidator(_terms, json_schema_input_type=Sections[Operand])]
