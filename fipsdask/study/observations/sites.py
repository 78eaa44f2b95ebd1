"""Sites as a run file names them: in any letter case, and a tower either whole or by inlet."""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.model.names import match, suggestion

INLET = re.compile(r"-[\d.]+m$")


def _entry(site: str, names: Collection[str]) -> str | None:
    return match(site, names) or match(INLET.sub("", site), names)


def own_of[T](given: T | Mapping[str, T], site: str, key: str) -> T:
    """Return what holds for a site, from one value for all or from a table."""
    if not isinstance(given, Mapping):
        return given
    if (name := _entry(site, given)) is None:
        raise InputError(f"{key!r} has no entry for the site {site!r}, only for {list(given)}.")
    return given[name]


def by_site(given: str | float | Mapping[str, str | float], sites: pd.Series, unit: str, key: str) -> pd.Series:
    """Return an amount for each of some sites."""
    amounts = {site: units.required(str(own_of(given, site, key)), unit, key) for site in sites.unique()}
    return sites.map(amounts).astype(np.float64)


def are_among(sites: pd.Series, names: Collection[str]) -> pd.Series:
    return sites.isin([site for site in sites.unique() if _entry(site, names)])


def check_known(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse a name that no observation has, since a slip in it would change the result without a sign."""
    for name in names:
        if known and not any(_entry(site, [name]) for site in known):
            raise InputError(f"No observation is of the site {name!r}. {suggestion(name, sorted(known))}")
