"""The keys of a run file, with their types and defaults."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dask.utils import parse_bytes
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

FILE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .-]{0,59}", re.IGNORECASE)
LEAST_MEMORY = 1e6  # less is a number whose unit was forgotten


def _beside_file(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError("must be a path in quotes, with / between its folders")
    if "://" in value:
        raise ValueError("must be a path on a file system rather than a URL")
    folder: Path = (info.context or {})["folder"]
    return (folder / Path(value).expanduser()).resolve()


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("must list each value once")
    return values


def _as_bytes(value: Any) -> float:
    try:
        size = parse_bytes(value) if re.match(r"\s*[\d.]", str(value)) else 0
    except (ValueError, OverflowError):
        size = 0
    if size < LEAST_MEMORY:
        raise ValueError('must be a size with its unit, such as "2GB" or "1.5GB"')
    return float(size)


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


Place = Annotated[Path, BeforeValidator(_beside_file)]
Count = Annotated[int, Field(ge=1)]
Names = Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_distinct)]
Probability = Annotated[float, AfterValidator(_probability)]
Probabilities = Annotated[list[Probability], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Aggregate(Section):
    """One table of results. `by` names levels of the state or columns of `table`, and `weights` a column."""

    by: Names = []
    frequency: str | None = None
    statistic: Annotated[Literal["sum", "mean"], BeforeValidator(_lowered)] = "sum"
    blocks: Annotated[Names, Field(min_length=1)] | None = None
    table: Place | None = None
    weights: str | None = None
    factor: float = 1.0

    @model_validator(mode="after")
    def _weights_have_a_table(self) -> Self:
        if self.weights is not None and self.table is None:
            raise ValueError(f'takes its weights from a column {self.weights!r}, so it needs table = "FILE.csv"')
        return self


class Draws(Section):
    count: Count = 1000
    seed: Annotated[int, Field(ge=0)] = 0
    quantiles: Probabilities = [0.025, 0.5, 0.975]


class Cluster(Section):
    workers: Count | None = None
    threads: Count = 1
    memory: Annotated[float, BeforeValidator(_as_bytes)] | None = None
    dashboard: bool = True


def _distinct_files(aggregates: dict[str, Aggregate]) -> dict[str, Aggregate]:
    seen: dict[str, str] = {}
    for name in aggregates:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            raise ValueError(f"has both {other!r} and {name!r}, one file name on Windows and macOS, so rename one")
    return aggregates or {"total": Aggregate()}


class RunFile(Section):
    problem: Place
    output: Place
    method: Annotated[str, BeforeValidator(_lowered)] = "auto"
    gamma: Annotated[float, Field(gt=0)] = 1.0
    workdir: Place | None = None
    aggregates: Annotated[
        dict[Annotated[str, AfterValidator(_file_name)], Aggregate],
        AfterValidator(_distinct_files),
        Field(validate_default=True),
    ] = {}
    draws: Draws | None = None
    cluster: Cluster = Cluster()

    @property
    def inputs(self) -> set[Path]:
        """Every file and store that a run reads."""
        return {self.problem, *(aggregate.table for aggregate in self.aggregates.values() if aggregate.table)}
