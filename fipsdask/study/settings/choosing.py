"""The sections that choose among the observations: filters, and sites that are held out."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from fipsdask.study.settings.values import Section, Some, Word

LOCAL = "local_influence"  # the one variable that is computed from the footprints' values


def _threshold(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise ValueError('must be a number, or a number with its unit in quotes such as "200 m"')
    return value if isinstance(value, str) else float(value)


def _arc(value: Any) -> list[float]:
    is_pair = isinstance(value, list) and len(value) == 2
    if not is_pair or not all(type(own) in (int, float) and 0 <= own <= 360 for own in value) or value[0] == value[1]:
        raise ValueError("must be two different directions from 0 to 360 degrees, such as [300, 60]")
    return [float(own) for own in value]


def _or_by_site(check: Any) -> PlainValidator:
    return PlainValidator(lambda v: {str(k): check(own) for k, own in v.items()} if isinstance(v, dict) else check(v))


Threshold = Annotated[float | str | dict[str, float | str], _or_by_site(_threshold)]
Arc = Annotated[list[float] | dict[str, list[float]], _or_by_site(_arc)]


class Filter(Section):
    """A test that data must pass to be used, as ``[filters.NAME]`` describes it.

    Parameters
    ----------
    variable, of
        A variable of the "footprints" or a column of the "observations", or "local_influence".
    above, below
        Thresholds such as "200 m", or a mapping with one for each site. A value that equals one fails.
    directions
        The arc to keep, clockwise in degrees, such as (300, 60), or a mapping with one for each site.
    from_inlet
        Whether the variable is a height that is counted from the inlet's.
    radius
        How far "local_influence" reaches. By default it takes 5 by 5 cells.
    units
        The variable's, where the files lack them or have them wrong.
    sites, species
        The sites and the gases to test, if not all.
    missing
        Whether to "drop" or to "keep" data whose variable has no value.
    """

    variable: Annotated[str, Field(min_length=1)]
    of: Word[Literal["footprints", "observations"]] = "footprints"
    above: Threshold | None = None
    below: Threshold | None = None
    directions: Arc | None = None
    from_inlet: bool = False
    radius: str | None = None
    units: str | None = None
    sites: Some[str] | None = None
    species: Some[str] | None = None
    missing: Word[Literal["drop", "keep"]] = "drop"

    @property
    def is_local(self) -> bool:
        return self.of == "footprints" and "_".join(self.variable.casefold().split()) == LOCAL

    @model_validator(mode="after")
    def _is_one_test(self) -> Self:
        has_threshold = self.above is not None or self.below is not None
        if has_threshold == (self.directions is not None):
            raise ValueError('needs either thresholds, such as above = "200 m", or directions = [300, 60]')
        if self.radius is not None and not self.is_local:
            raise ValueError(f"has a 'radius', which is only for variable = \"{LOCAL}\"")
        if self.is_local and (idle := sorted({"directions", "from_inlet", "units"} & self.model_fields_set)):
            raise ValueError(f"tests a share of the footprint, so remove its key {idle[0]!r}")
        if self.from_inlet and self.directions is not None:
            raise ValueError("tests directions, so remove its key 'from_inlet'")
        return self


class Validation(Section):
    """What is modelled but not fitted, as ``[validation]`` describes it.

    Parameters
    ----------
    sites
        The sites to hold out. "TAC" stands for all of a tower's inlets, and "TAC-100m" for one of several.
    """

    sites: Some[str]
