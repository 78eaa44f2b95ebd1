"""What a run file describes, as Python objects."""

# Each name loads on first use, so that the command line starts quickly.
lazy from fipsdask.study.settings.assembled import Imi, Matrices, Regression
lazy from fipsdask.study.settings.background import Background, BackgroundSeries, Boundary, Offsets
lazy from fipsdask.study.settings.choosing import Filter, Validation
lazy from fipsdask.study.settings.fluxes import Sector, State, Std, Totals
lazy from fipsdask.study.settings.gases import FurtherGas, Ratio
lazy from fipsdask.study.settings.measurements import Errors, Footprints, Observations
lazy from fipsdask.study.settings.results import Aggregate
lazy from fipsdask.study.settings.unknowns import UnknownFactor, UnknownScale
lazy from fipsdask.study.study import Study
lazy from fipsdask.study.validation import HeldOut

__all__ = [
    "Aggregate",
    "Background",
    "BackgroundSeries",
    "Boundary",
    "Errors",
    "Filter",
    "Footprints",
    "FurtherGas",
    "HeldOut",
    "Imi",
    "Matrices",
    "Observations",
    "Offsets",
    "Ratio",
    "Regression",
    "Sector",
    "State",
    "Std",
    "Study",
    "Totals",
    "UnknownFactor",
    "UnknownScale",
    "Validation",
]
