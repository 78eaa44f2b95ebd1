"""The units of derived quantities, which follow from those of their operands."""

from collections.abc import Sequence
from dataclasses import dataclass

from fipsdask.errors import InputError
from fipsdask.study.settings.results import Derived
from fipsdask.units import ratio


@dataclass(frozen=True)
class Measure:
    units: str = ""  # empty where they are not known
    moles: float | None = None  # the mol/s in one of them, for a rate of emission
    overlapping: str | None = None  # the level that has both groups and their members
    suffix: str = ""  # of the units, such as " per year", which `moles` leaves out

    def factor_to(self, other: Measure) -> float | None:
        """Return what brings a value to the units of another, or None if that is not known."""
        if self.units == other.units:
            return 1.0
        if self.suffix != other.suffix:
            return None
        if self.moles and other.moles:
            return self.moles / other.moles
        return ratio(self.units.removesuffix(self.suffix), other.units.removesuffix(other.suffix))


def conversions(settings: Derived, operands: Sequence[Measure]) -> list[float]:
    """Return the factor that brings each operand to the units of the first. A user's own `factor` is trusted."""
    first = operands[0]
    for own in operands if settings.operation != "ratio" else ():
        if own.units and first.units and own.factor_to(first) is None and not (own.suffix or first.suffix):
            raise InputError(
                f"{own.units!r} cannot be converted to {first.units!r}, so the two have no {settings.operation}. "
                "Give the tables the same 'units', and one of them a 'factor' if it needs one."
            )
    return [own.factor_to(first) or 1.0 for own in operands]


def of_result(settings: Derived, operands: Sequence[Measure], per: str) -> Measure:
    """`per` names the unit of a trend's level."""
    first, overlapping = operands[0], next((own.overlapping for own in operands if own.overlapping), None)
    are_alike = all(own.factor_to(first) for own in operands)
    units, moles, suffix = "", None, first.suffix
    match settings.operation:
        case "share" | "exceedance":
            units = "1"
        case "ratio" if all(own.units for own in operands):
            units = "1" if are_alike else f"({first.units}) / ({operands[1].units})"
        case "trend" if first.units:
            units, moles, suffix = f"{first.units} per {per}", first.moles, f"{suffix} per {per}"
        case "sum" | "difference" | "maximum" | "minimum" if are_alike:
            units, moles = first.units, first.moles
    if settings.factor != 1 and units:
        times = f" × {settings.factor:g}"
        units, suffix = "%" if (units, settings.factor) == ("1", 100) else units + times, suffix + times
    return Measure("" if units == "1" else units, moles, overlapping, suffix)
