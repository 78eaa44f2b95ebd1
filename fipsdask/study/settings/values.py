"""The kinds of value that a run file holds, each with its check."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar

from dask.utils import parse_bytes
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo

from fipsdask import limits
from fipsdask.store.places import is_url, locate

FILE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .-]{0,59}", re.IGNORECASE)
LEAST_MEMORY = 1e6  # less is a number whose unit was forgotten

SPAN = re.compile(r"\s*(\d+(?:\.\d+)?)?\s*([A-Za-z]+)\s*")
SECONDS = {1: "s sec second", 60: "min minute", 3600: "h hr hour", 86400: "d day", 604800: "w week"}
MONTHS = {1: "month", 3: "qs quarter", 12: "ys yr year"}
YEAR_SECONDS = 365.25 * 86400

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def _beside_file(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError("must be a path in quotes, with / between its folders")
    if "://" in value:
        raise ValueError("must be a path on a file system rather than a URL")
    folder: Path = (info.context or {})["folder"]
    return (folder / Path(value).expanduser()).resolve()


def _store(value: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str) or not is_url(value):
        return _beside_file(value, info)
    try:
        return str(locate(value))
    except ValueError as error:
        raise ValueError(f"cannot be used. {str(error).removesuffix('.')}") from None


def _pattern(value: Any, info: ValidationInfo) -> Path:
    _beside_file(value, info)
    return Path((info.context or {})["folder"]).resolve() / Path(value).expanduser()


@dataclass(frozen=True)
class Months:
    count: int


def _step(value: Any) -> timedelta | Months:
    if parts := isinstance(value, str) and SPAN.fullmatch(value):
        count, word = float(parts[1] or 1), "month" if parts[2] == "MS" else parts[2].lower()
        for sizes in (SECONDS, MONTHS):
            for size, names in sizes.items():
                is_named = word in names.split() or (len(word) > 2 and word.removesuffix("s") in names.split())
                if is_named and count * size > limits.YEARS * (YEAR_SECONDS if sizes is SECONDS else 12):
                    raise ValueError(f"must be at most {limits.YEARS:,} years")
                if is_named and count * size >= 1 and (count * size).is_integer():
                    return timedelta(seconds=count * size) if sizes is SECONDS else Months(int(count * size))
    raise ValueError('must be a length of time in quotes, such as "30min", "6h", "7D", "1 month" or "1 year"')


def _duration(value: Any) -> timedelta:
    step = _step(value)
    return timedelta(days=step.count * 365.25 / 12) if isinstance(step, Months) else step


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
class Rows:
    """The rows of the quantity named `of` that have the given label in each level of `where`."""

    of: str
    where: Mapping[str, str | float | date]


def _rows(value: Any) -> Rows:
    where = dict(value) if isinstance(value, dict) else {"of": value}
    of = where.pop("of", None)
    if not isinstance(of, str) or not all(isinstance(label, str | int | float | date) for label in where.values()):
        raise ValueError('must be a name in quotes, or a name and labels such as { of = "regions", region = "North" }')
    return Rows(of, where)


def _two_rows(value: Any) -> tuple[Rows, Rows]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError('must list two quantities, such as ["after", "before"]')
    return _rows(value[0]), _rows(value[1])


Some = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]
"""One value, or a list of them without repeats."""

Place = Annotated[Path, BeforeValidator(_beside_file)]
StorePlace = Annotated[Path | str, PlainValidator(_store)]
"""A folder, or the text of an s3:// URL."""

Patterns = Annotated[list[Annotated[Path, BeforeValidator(_pattern)]], Field(min_length=1), BeforeValidator(_as_list)]
Sections = Annotated[list[T], BeforeValidator(_as_list)]
"""[name] once, or [[name]] several times."""

Step = Annotated[timedelta | Months, PlainValidator(_step)]
Duration = Annotated[timedelta, PlainValidator(_duration)]
Time = Annotated[datetime, PlainValidator(_time)]
Amount = Annotated[float | str, PlainValidator(_amount)]
FileName = Annotated[str, AfterValidator(_file_name)]
Names = Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_distinct)]
Word = Annotated[T, BeforeValidator(_lowered)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, AfterValidator(_probability)]
Bytes = Annotated[float, BeforeValidator(_as_bytes)]
Operand = Annotated[Rows, PlainValidator(_rows)]
Operands = Annotated[tuple[Rows, Rows], PlainValidator(_two_rows)]
