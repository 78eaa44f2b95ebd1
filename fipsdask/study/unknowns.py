"""The priors that a run file describes: with an Unknown on their stds or scales, lognormal, and bounded."""

from typing import Any

import numpy as np
import scipy  # which loads its slow `stats` only when that is used

from fipsdask.errors import InputError
from fipsdask.model.covariances.blockwise import Lognormal
from fipsdask.model.covariances.bounded import Bounded
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.covariances.student import StudentT
from fipsdask.model.unknown import Flat, Unknown
from fipsdask.study.settings.unknowns import UnknownFactor, UnknownScale


def with_unknown(model: CovarianceModel, settings: UnknownFactor | None, name: str) -> CovarianceModel:
    return model if settings is None else model.with_std(Unknown(name, _distribution(settings), settings.by))


def unknown_scale(stated: float, settings: UnknownScale, name: str) -> Unknown:
    """Return the Unknown that is the stated length or timescale times the factor, in the same unit."""
    factor = _distribution(settings)
    moved = {key: stated * factor.kwds.get(key, usual) for key, usual in (("loc", 0.0), ("scale", 1.0))}
    return Unknown(name, factor.dist(**factor.kwds | moved))


def _distribution(settings: UnknownFactor | UnknownScale) -> Any:
    arguments = settings.model_extra or {}
    family: Any = Flat if settings.prior == "flat" else getattr(scipy.stats, settings.prior, None)
    if family is not Flat and not isinstance(family, scipy.stats.rv_continuous):
        raise InputError(
            f"The prior of an unknown must be 'flat' or a continuous distribution of scipy.stats, such as "
            f"'lognorm' or 'halfcauchy', not {settings.prior!r}."
        )
    try:
        return family(**arguments)
    except TypeError:
        takes = "none" if family is Flat else ", ".join(filter(None, [getattr(family, "shapes", None), "loc, scale"]))
        raise InputError(f"The arguments of {settings.prior!r} are {takes}, not {list(arguments)}.") from None


def with_tails(errors: CovarianceModel, df: float | None) -> CovarianceModel:
    return errors if df is None else StudentT(errors, df)


def prior_of(
    correlation: CovarianceModel, std: Any, mean: Any, is_lognormal: bool, unknown: UnknownFactor | None, name: str
) -> CovarianceModel:
    """`std` is that of x, in either case. For a lognormal the Unknown multiplies that of log x."""
    if not is_lognormal:
        return with_unknown(correlation.with_std(std), unknown, name)
    # A mean that is not positive is left for the problem to name.
    share = std / np.where(np.asarray(mean) > 0, mean, np.inf)
    return Lognormal(with_unknown(correlation.with_std(np.sqrt(np.log1p(share**2))), unknown, name))


def with_bounds(model: CovarianceModel, lower: Any, upper: Any) -> CovarianceModel:
    if lower is None and upper is None:
        return model
    if isinstance(model, Lognormal):
        raise InputError("A lognormal prior cannot have bounds. Set lognormal = false, or remove 'lower' and 'upper'.")
    return Bounded(model, lower, upper)
