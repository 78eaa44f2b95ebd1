"""The demo's files, laid out as NAME's and its users' are. Each is written only if it is missing, so edits stay."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.demo import land
from fipsdask.demo.transport import PERIOD_HOURS, TIMES
from fipsdask.demo.world import HEIGHTS, INLET, PLANNED, PROFILE, TOWERS, World
from fipsdask.errors import StoreExistsError

ABOUT = {"species": "ch4", "comment": "Invented by 'fipsdask demo'. These are no real data."}
ALONG = {"n": "lon", "e": "lat", "s": "lon", "w": "lat"}


def write(world: World, folder: Path) -> Path:
    """Write the inputs and the run file, and return the run file's path."""
    if (folder / "problem.zarr").exists() and not (folder / "footprints").exists():
        raise StoreExistsError(
            f"{folder} holds a problem that is not this demo's, and is left as it is. "
            "Solve it with 'fipsdask run', or start the demo in another folder."
        )
    for name, content in _contents(world):
        if (path := folder / name).exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")  # half a file, from a demo that was stopped, would be kept as an edit
        if isinstance(content, str):
            draft.write_text(content, encoding="utf-8")
        else:
            packed = {name: {"zlib": True, "complevel": 1} for name, own in content.items() if own.ndim > 1}
            content.to_netcdf(draft, engine="netcdf4", encoding=packed)
        draft.replace(path)
    return folder / "run.toml"


def as_csv(table: pd.DataFrame) -> str:
    return table.to_csv(index=False, lineterminator="\n")


def _contents(world: World) -> Iterator[tuple[str, str | xr.Dataset]]:
    for site in world.footprints:
        yield f"footprints/{site}-{INLET}magl_{TIMES[0]:%Y%m}.nc", _footprints(world, site)
    for site, table in world.observations.items():
        yield f"observations/{site}.csv", as_csv(table)
    for sector, flux in world.inventory.items():
        variables = {"flux": (("lat", "lon"), 1e-9 * flux, {"units": "mol/m2/s"})}
        yield f"inventory/{sector}.nc", xr.Dataset(variables, _grid(), ABOUT)
    edges = {f"vmr_{edge}": (("height", ALONG[edge]), own, {"units": "ppb"}) for edge, own in world.boundary.items()}
    yield "boundary.nc", xr.Dataset(edges, _grid() | {"height": HEIGHTS}, ABOUT)
    mask = {"country": (("lat", "lon"), world.countries), "name": ("ncountries", ["Ocean", *land.COUNTRIES])}
    yield "countries.nc", xr.Dataset(mask, _grid(land.FINER), {"comment": "Rough, and cut off at the demo's domain."})
    yield "run.toml", (files(__package__) / "run.toml").read_text(encoding="utf-8")


def _grid(finer: int = 1) -> dict[str, object]:
    lats, lons = land.centres(finer)
    return {"lat": ("lat", lats, {"units": "degrees_north"}), "lon": ("lon", lons, {"units": "degrees_east"})}


def _footprints(world: World, site: str) -> xr.Dataset:
    own, (lat, lon) = world.footprints[site], (TOWERS | PLANNED)[site]
    values = np.moveaxis(own.values, 0, -1).astype(np.float32)
    variables = {
        "fp": (("lat", "lon", "time"), values, {"units": "(mol/mol)/(mol/m2/s)"}),
        "PBLH": ("time", world.depth, {"units": "m"}),
        "release_lat": ("time", np.full(len(TIMES), lat), {"units": "degrees_north"}),
        "release_lon": ("time", np.full(len(TIMES), lon), {"units": "degrees_east"}),
    }
    for edge, shares in own.exits.items():
        by_height = np.multiply.outer(PROFILE, shares.T).astype(np.float32)
        variables[f"particle_locations_{edge}"] = ("height", ALONG[edge], "time"), by_height, {"units": "1"}
    clock = "time", TIMES, {"period": f"{PERIOD_HOURS} hours", "label": "left"}
    about = {"site": site, "inlet_height": f"{INLET}m", "comment": ABOUT["comment"]}
    return xr.Dataset(variables, _grid() | {"height": HEIGHTS, "time": clock}, about)
