"""A year of a national network of towers: from its files to the report, and under ten scenarios."""

import statistics
import time
from uuid import uuid4

import numpy as np
import pandas as pd

import fipsdask as fd
from benchmarks.harness import Setting, cluster, process_pool, report_ratio, seconds
from benchmarks.towers import BACKGROUND, COARSEN, MODEL_STD, PRIOR_STD, SITES, Network, by_hand

RUN = """
output = "result-{token}"
species = "ch4"
molar_mass = 16.0425
footprints = {{ files = "feet/*.nc" }}
observations = {{ files = "obs/*.csv", units = "ppb" }}
state = {{ step = "1 month" }}
background = {{ value = "{background} ppb" }}
totals.countries = {{ mask = "countries.nc" }}
cluster = {{ kind = "existing", address = "{address}" }}
"""
PRIOR = {"files": "flux.nc", "coarsen": COARSEN, "std": PRIOR_STD}
KEYS = {"sectors.all": PRIOR, "errors": {"std": f"{MODEL_STD} ppb"}}
SCENARIOS = [
    *({"sectors.all": PRIOR | change} for change in ({"std": 0.25}, {"std": 1.0}, {"length": "200km"})),
    {"sectors.all": PRIOR | {"timescale": "60D"}},
    *({"errors": {"std": std}} for std in ("5 ppb", "20 ppb")),
    {"errors": {"std": f"{MODEL_STD} ppb", "relative": "20%"}},
    *({"sites": sites} for sites in (SITES[1:], SITES[:-1], SITES[1:4])),
]


def _run(network: Network, address: str, keys: dict[str, object]) -> dict[str, pd.DataFrame]:
    """Write a run file with some more keys, and run it into a new folder, so that deleting the last is not timed."""
    lines = [f"{key} = {_toml(value)}" for key, value in keys.items()]
    (path := network.folder / "run.toml").write_text(
        RUN.format(token=uuid4().hex, address=address, background=BACKGROUND) + "\n".join(lines)
    )
    with fd.Run(path) as run:
        run.publish()
        return run.tables()


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(own)}" for key, own in value.items()) + "}"
    return repr(value)


def _numbers(table: pd.DataFrame) -> np.ndarray:
    return table[["posterior_mean", "posterior_std"]].to_numpy()


def scenarios(setting: Setting) -> None:
    """Ten scenarios of priors, errors and sites on five towers' year, with their main run, against ten runs."""
    with process_pool() as pool:
        network = Network.written(setting, pool)
    with cluster() as client:
        address = client.scheduler.address

        def together() -> list[np.ndarray]:
            changes = {f"scenarios.s{k}.{key}": own for k, each in enumerate(SCENARIOS) for key, own in each.items()}
            tables = _run(network, address, KEYS | changes)
            return [_numbers(tables[f"scenarios/s{k}/countries"]) for k in range(len(SCENARIOS))]

        # The ten runs are long enough to be timed once, and `together` warms the cluster up for them.
        found, ours = together(), statistics.median(seconds(together) for _ in range(setting.repeats))
        start = time.perf_counter()
        apart = [_numbers(_run(network, address, KEYS | changes)["countries"]) for changes in SCENARIOS]
        theirs = time.perf_counter() - start
    np.testing.assert_allclose(found, apart, rtol=1e-7)
    report_ratio("scenarios", theirs, ours, 5)


def files_to_report(setting: Setting) -> None:
    """Five towers' year of NAME files to monthly fluxes, totals and a report, against xarray, NumPy and Matplotlib."""
    with process_pool() as pool:
        network = Network.written(setting, pool)
        with cluster() as client:
            address = client.scheduler.address
            theirs, ours = setting.race(
                lambda: by_hand(network, pool), lambda: _numbers(_run(network, address, KEYS)["countries"])
            )
    report_ratio("files to report", theirs, ours, 4)
