"""The sections that choose among the observations: filters, and sites that are held out."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from fipsdask.study.settings.values import Amount, Section, Some, Word, signed_amount

LOCAL = "local_influence"  # the one variable that is computed from the footprints' values


def _arc(value: Any) -> list[float]:
    is_pair = isinstance(value, list) and len(value) == 2
    if not is_pair or not all(type(own) in (int, float) and 0 <= own <= 360 for own in value) or value[0] == value[1]:
        raise ValueError("must be two different directions from 0 to 360 degrees, such as [300, 60]")
    return [float(own) for own in value]


def _or_by_site(check: Any, kind: Any) -> PlainValidator:
    return PlainValidator(
        lambda v: {str(k): check(own) for k, own in v.items()} if isinstance(v, dict) else check(v),
        kind | dict[str, kind],
    )


Threshold = Annotated[float | str | dict[str, float | str], _or_by_site(signed_amount, Amount)]
Arc = Annotated[
    list[float] | dict[str, list[float]], _or_by_site(_arc, Annotated[list[float], Field(min_length=2, max_length=2)])
]


class Filter(Section):
    """A test that data must pass to be used. Its name appears in the counts of what is left out.

    Examples
    --------
    >>> well_mixed = fd.study.Filter(variable="PBLH", above="50 m", from_inlet=True)
    >>> steady = fd.study.Filter(of="observations", variable="std", below="5 ppb")
    """

    variable: Annotated[str, Field(min_length=1)]
    """The name of the variable or column to test, in any letter case. `"local_influence"` is the share of a footprint
    that lies near its receptor."""
    of: Word[Literal["footprints", "observations"]] = "footprints"
    """The files that hold the variable."""
    above: Threshold | None = None
    """The variable must lie above this threshold, such as `"200 m"`. A table gives one for each site. A value that
    equals the threshold fails."""
    below: Threshold | None = None
    """The variable must lie below this threshold. A table gives one for each site. A value that equals the threshold
    fails."""
    directions: Arc | None = None
    """In place of thresholds, the arc of directions to keep, or a table with one for each site. It runs clockwise in
    degrees and includes its ends, so `[300, 60]` keeps northerly winds."""
    from_inlet: bool = False
    """Whether the variable is a height that is to be counted from the inlet, and not from the ground."""
    radius: str | None = None
    """How far local influence reaches, such as `"50 km"`. By default it covers the 5 by 5 cells around the receptor."""
    units: str | None = None
    """The variable's units, where the files lack them or have them wrong."""
    sites: Some[str] | None = None
    """The sites to test, by default all. A filter on the observations takes whole sites, and not inlets."""
    species: Some[str] | None = None
    """The gases to test, by default all. A filter on `value` or `std` tests only the main gas, unless this names
    others."""
    missing: Word[Literal["drop", "keep"]] = "drop"
    """What to do with data whose variable is NaN or a fill value. They are counted apart from those that fail the
    test."""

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
    """Sites that are modelled and scored but not fitted, as a test of the result.

    Examples
    --------
    >>> validation = fd.study.Validation(sites=["HFD"])
    """

    sites: Some[str]
    """The sites to hold out. `"TAC"` stands for all of a tower's inlets, and `"TAC-100m"` for one of several."""
