"""The names of a run's NetCDF files, and the folder in which FLUXIE finds the same files under its own names."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fipsdask import countries, gases
from fipsdask.errors import InputError
from fipsdask.pipeline.output import Files
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.regions import Regions
from fipsdask.study.settings.schema import RunFile

FLUXES = "fluxes.nc"
FOLDER, MODEL = "fluxie", "fipsdask"
CONFIGS = [f"{FOLDER}/configs/{name}_info.json" for name in ("species", "regions", "site", "models")]
HALF_A_YEAR = 183 * 86400


def mole_fraction_files(settings: RunFile) -> dict[str, str]:
    """Return the name of each gas's file, if the run writes any."""
    if not (settings.footprints and settings.save_mole_fractions):
        return {}
    further = {gas: f"mole_fractions_{gases.key(gas)}.nc" for gas in settings.gases}
    return {str(settings.species): "mole_fractions.nc"} | further


def frequency(emissions: Emissions) -> str:
    """Return the nearer to the state's step of the two that FLUXIE knows."""
    periods = emissions.recipe.steps.cut(emissions.recipe.period).values()
    return "yearly" if max(period.seconds for period in periods) > HALF_A_YEAR else "monthly"


def country_codes(regions: Regions) -> dict[str, str]:
    """Return the ISO code of each region that is a country, and the name of any other."""
    names = list(map(str, regions.names))
    known = {name: country.iso3 for name, country in countries.identify(names).items()}
    codes = [known.get(name) or name for name in names]
    return {name: code if codes.count(code) == 1 else name for name, code in zip(names, codes, strict=True)}


def names(settings: RunFile, emissions: Emissions) -> list[str]:
    """Return the names of the NetCDF files, and of all in FLUXIE's folder."""
    links = _links(settings, emissions)
    return [*links.values(), *links, *CONFIGS]


def files(settings: RunFile, emissions: Emissions, regions: Regions | None, rows: list[pd.DataFrame]) -> Files:
    """Return what writes FLUXIE's folder, once the NetCDF files lie beside it. `rows` are the observations."""
    codes = {} if regions is None else country_codes(regions)
    configs = (
        _species(settings, emissions),
        {"country_codes": codes, "regions": {}},
        _sites(pd.concat(rows)) if rows else {},
        {"model_labels": {MODEL: MODEL}},
    )
    return {
        **{name: partial(_link, source) for name, source in _links(settings, emissions).items()},
        **{name: partial(_write_json, config) for name, config in zip(CONFIGS, configs, strict=True)},
    }


def _links(settings: RunFile, emissions: Emissions) -> dict[str, str]:
    """Return the file that each of FLUXIE's names stands for."""
    period = frequency(emissions)

    def stem(gas: str | None) -> str:
        return f"{FOLDER}/{MODEL}/{gases.key(gas)}/{MODEL}_{gases.key(gas)}_{period}"

    fractions = {f"{stem(gas)}_concentrations.nc": name for gas, name in mole_fraction_files(settings).items()}
    return {f"{stem(emissions.gas.name)}.nc": FLUXES} | fractions


def _link(source: str, path: Path) -> None:
    """A hard link takes no room, and holds wherever the folder is moved."""
    original = path.parents[3] / source
    try:
        path.hardlink_to(original)
    except OSError:  # a file system without links
        shutil.copyfile(original, path)


def _write_json(config: object, path: Path) -> None:
    path.write_text(json.dumps(config, indent=2))


def _species(settings: RunFile, emissions: Emissions) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        gases.key(name): {"species_print": str(name).upper(), "molar_mass": None}
        for name in (emissions.gas.name, *settings.gases)
    }
    with suppress(InputError):  # a run whose totals count moles needs no molar mass
        found[gases.key(emissions.gas.name)]["molar_mass"] = emissions.gas.grams
    return found


def _sites(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the places of the sites that do not move, which FLUXIE marks on its maps."""
    places = rows[["site", "lat", "lon"]].dropna().drop_duplicates().drop_duplicates("site", keep=False)
    return {site: {MODEL: {"latitude": lat, "longitude": lon}} for site, lat, lon in places.itertuples(index=False)}
