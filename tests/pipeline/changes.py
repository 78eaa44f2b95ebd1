"""A small run of each kind, and a change to every key of the run file."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from tests.imi_files import LAT as IMI_LAT
from tests.imi_files import LON as IMI_LON
from tests.imi_files import write_imi
from tests.pipeline.conftest import UNIT, small_problem
from tests.towers import LAT, LON, gridded

TIMES = pd.date_range("2024-07-01", periods=8, freq="2D")
STEPS = pd.date_range("2024-07-04", periods=8, freq="D")  # all within the span of one file of footprints
SIDES = {"n": "lon", "e": "lat", "s": "lon", "w": "lat"}


def write_files(folder):
    rng, shape, heights = np.random.default_rng(0), (len(LAT), len(LON)), {"height": [500.0, 1500.0]}
    for name in ("a", "b"):  # two versions of each file
        (own := folder / name).mkdir()
        feet = gridded("fp", rng.random((len(TIMES), *shape)), "(mol/mol)/(mol/m2/s)", TIMES).assign_coords(heights)
        feet["fp_HiTRes"] = feet["fp"] * xr.DataArray([0.2, 0.3, 0.5], {"H_back": [0, 1, 2]})
        feet["PBLH"] = "time", 100.0 * np.array([1, 2, 3, 4, np.nan, 6, 7, 8]), {"units": "m"}
        feet["wind_direction"] = "time", 45.0 * np.arange(8), {"units": "degrees"}
        feet["release_lat"], feet["release_lon"] = (xr.full_like(feet["time"], at, float) for at in (LAT[0], LON[0]))
        edges = xr.Dataset(coords={"time": STEPS, "lat": LAT, "lon": LON, **heights})
        for side, along in SIDES.items():
            size = (2, feet.sizes[along])
            feet[f"particle_locations_{side}"] = ("time", "height", along), np.full((len(TIMES), *size), 1 / 40)
            values = rng.uniform(1890, 1910, (len(STEPS), *size))
            edges[f"vmr_{side}"] = ("time", "height", along), values, {"units": "ppb"}
        feet.assign_attrs(time_period="1 hour").to_netcdf(own / "TAC-100magl_202407.nc")
        feet.assign_attrs(time_period="1 hour").to_netcdf(own / "TAC-column-202407.nc")
        feet.assign_attrs(time_period="1 hour").to_netcdf(own / "B-10magl_202407.nc")
        edges.to_netcdf(own / "edges.nc")
        flux = gridded("flux", rng.uniform(1e-9, 3e-9, (len(STEPS), *shape)), "mol/m2/s", STEPS)
        flux.assign(other=(2 * flux["flux"]).assign_attrs(units="mol/m2/s")).to_netcdf(own / "flux.nc")
        months, wider = pd.date_range("2023", periods=12, freq="MS"), LAT[0] + 0.234 * np.arange(-2, 4)
        gridded("flux", rng.uniform(1, 3, (12, 6, 6)), "nmol/m2/s", months, wider).to_netcdf(own / "2023.nc")
        regions = gridded("region", rng.integers(1, 4, shape))
        regions.assign(other=regions["region"] % 2 + 1).to_netcdf(own / "regions.nc")
        times = pd.DatetimeIndex([time + pd.Timedelta(minutes=k) for time in TIMES[2:5] for k in (-50, 0, 35, 70, 105)])
        series = pd.DataFrame({"site": "TAC", "time": times.strftime("%Y-%m-%d %H:%M")})
        series[["value", "other"]] = rng.integers(1930, 1936, (len(times), 2))
        series.assign(check=list("xxyxy") * 3).to_csv(own / "series.csv", index=False)
        series.assign(site=np.repeat(["TAC", "B", "B"], 5)).to_csv(own / "two.csv", index=False)
        ratios = gridded("ratio", np.full(shape, ord(name) / 1e3), "mol/mol")
        ratios.assign(other=(2 * ratios["ratio"]).assign_attrs(units="mol/mol")).to_netcdf(own / "ratios.nc")
        table = pd.DataFrame(rng.uniform(1, 2, (6, 4)), columns=["y", "z", "u", "intercept"])
        table.assign(group=list("ppqqrr")).to_csv(own / "table.csv", index=False)
        matrices = {key: (("obs", "state"), rng.random((3, 3))) for key in ("H", "G")}
        matrices |= {key: ("obs", rng.random(3)) for key in ("y", "z")}
        xr.Dataset(matrices | {"site": ("obs", list("pqr")), "cell": ("state", list("stu"))}).to_netcdf(own / "m.nc")
        write_imi(own / "imi", oh=True, count=12, seed=ord(name))
        days = pd.date_range("2020-04-29", periods=8)
        flux = gridded("flux", rng.uniform(1e-9, 3e-9, (8, 14, 14)), "mol/m2/s", days, IMI_LAT, IMI_LON)
        flux.assign(other=flux["flux"]).to_netcdf(own / "imi.nc")
        small_problem(obs_cov=UNIT.with_std(rng.uniform(1, 2))).to_zarr(own / "problem.zarr")


RUNS = {
    **{key: {"problem": "a/problem.zarr"} for key in ("problem", "units")},
    "imi": {"imi.folder": "a/imi"},
    "matrices": {
        **{"matrices.file": "a/m.nc", "matrices.forward": "H", "matrices.obs": "y"},
        **{"matrices.obs_std": 1, "matrices.prior": 1, "matrices.prior_std": 1},
    },
    "regression": {
        **{"regression.table": "a/table.csv", "regression.response": "y", "regression.predictors": ["u"]},
        **{"regression.prior_std": 1, "regression.noise_std": 1},
    },
    "footprints": {
        **{"species": "ch4", "state.start": "2024-07-05", "state.end": "2024-07-10", "errors.std": "4 ppb"},
        **{"footprints.files": "a/TAC-100*.nc", "observations.files": "a/series.csv", "observations.units": "ppb"},
        **{"sectors.NAME.files": "a/flux.nc", "sectors.NAME.std": "50%", "background.boundary.files": "a/edges.nc"},
    },
}


@dataclass(frozen=True)
class To:
    """A key's new value, other keys that it needs before and after, and those that change with it. None removes."""

    value: object
    given: dict = field(default_factory=dict)
    along: dict = field(default_factory=dict)


def within(section, changes, given=None):
    wrapped = {key: to if isinstance(to, To) else To(to) for key, to in changes.items()}
    return {f"{section}.{key}": To(to.value, (given or {}) | to.given, to.along) for key, to in wrapped.items()}


def unknown(key, by, given=None):
    first = {f"{key}.prior": "lognorm", f"{key}.s": 0.3} | (given or {})
    prior = {"prior": To("gamma", along={f"{key}.s": None, f"{key}.a": 9})}
    return within(key, prior | ({"by": by} if by else {}), first)


def in_steps(section):
    return {f"{section}.step": "2D", f"{section}.timescale": "3D"}


def layout(section):
    flags = {f"{section}.columns.flag": "check", f"{section}.good_flags": "x"}
    return {
        **{"files": "b/series.csv", "units": "ppt", "columns": {"value": "other"}, "time_format": "%Y-%d-%m %H:%M"},
        **{"timezone": "+01:00", "stamp": To("end", {f"{section}.duration": "40min"}), "duration": "50min"},
        **{"good_flags": To("y", flags), "keep": {"check": "x"}, "missing": [1931, 1932], "format": "csv"},
        "site": "tac",
    }


NO_EDGES = {"background.boundary.files": None}
SERIES = NO_EDGES | {"background.series.files": "a/series.csv", "background.series.units": "ppb"}
SOLVED_EDGES, OFFSETS = {"background.boundary.std": "1%"}, {"background.offsets.std": "5 ppb"}
BASIS = {"sectors.NAME.basis": "a/regions.nc", "sectors.NAME.basis_variable": "region"}
AUTO = {"sectors.NAME.basis": "auto", "sectors.NAME.regions": 4}
STD_MAP = {"sectors.NAME.std": None, "sectors.NAME.std.files": "a/flux.nc"}
STD_TOTAL = {"sectors.NAME.std": None, "sectors.NAME.std.total": "30%"}
STD_TOTAL |= {"totals.NAME.mask": "a/regions.nc", "totals.NAME.regions": [1, 2]}
EARLIER = {"sectors.NAME.files": "a/2023.nc"}
HELD, REPEATED = EARLIER | {"sectors.NAME.hold": True}, EARLIER | {"sectors.NAME.repeat": True}
INVENTORY = {"imi.inventory": "a/imi.nc"}
COLUMN = {"footprints.files": "a/TAC-column*.nc", "observations.prior_terms_removed": True}
FILTER = {"filters.NAME.variable": "PBLH", "filters.NAME.above": "350 m"}
LOCAL = {"filters.NAME.variable": "local_influence", "filters.NAME.above": "10%"}
TWO_SITES = {"observations.files": "a/two.csv", "footprints.files": "a/*magl*.nc"}
GAS = {
    **{"gases.NAME.observations.files": "a/series.csv", "gases.NAME.observations.units": "ppt"},
    **{"gases.NAME.background.value": "1900 ppt", "gases.NAME.errors.std": "4 ppt", "gases.NAME.molar_mass": 30},
    **{"gases.NAME.ratios.NAME.value": "2 g/kg", "gases.NAME.observations.columns": {"value": "other"}},
}
MAPPED = GAS | {"gases.NAME.ratios.NAME.map": "a/ratios.nc", "gases.NAME.ratios.NAME.variable": "ratio"}

# Keys that bear on the problem or on its solve, where earlier work is reused.
OF_PROBLEMS = {
    "problem": "b/problem.zarr",
    **{"gamma": 2, "method": "observation", "tolerance": 1e-12, "max_iterations": 900, "effective_size": 100},
    **{"species": "co", "mole_fraction": "ppm", "molar_mass": To(16.1, {"sectors.NAME.units": "kg/m2/s"})},
    **within("footprints", {"files": "b/TAC-100*.nc", "site": "tac", "height": 50, "period": "2h", "stamp": "end"}),
    **within("footprints", {"time_resolved": True, "allow_inert": True, "units": "ppm/(mol/m2/s)"}),
    **within("footprints", {"max_level": 17, "top": "12km", "radius": "5km"}, COLUMN),
    **within("observations", layout("observations") | {"height": 100, "lat": 52, "lon": 1, "scale": "WMO-X2004A"}),
    **within("observations", {"hours": [0.5, 6], "hours_timezone": To("-01:00", {"observations.hours": [23.5, 6]})}),
    **within("observations", {"kernel_sum": 0.98, "error_correlation": 0.1}, COLUMN),
    "observations.prior_terms_removed": To(True, along=COLUMN),
    **within("state", {"start": "2024-07-06", "end": "2024-07-08", "step": "2D"}),
    "state.window": To("3D", along={"state.start": None}),
    "state.extent": To([39.8, 40.8, -1, 0.6], HELD),
    "sectors.NAME.hold": To(True, REPEATED, {"sectors.NAME.repeat": None}),
    "sectors.NAME.repeat": To(True, HELD, {"sectors.NAME.hold": None}),
    **within("sectors.NAME", {"files": "b/flux.nc", "variable": "other", "units": "umol/m2/s", "stamp": "end"}),
    **within("sectors.NAME", {"partial": True, "positive": "down", "state": "flux", "coarsen": 2}),
    **within("sectors.NAME", {"std": "20%", "lognormal": True, "length": "50km"}),
    **within("sectors.NAME", {"lower": "50%", "upper": 1.2}),
    **within("sectors.NAME", {"basis": "b/regions.nc", "basis_variable": "other"}, BASIS),
    **dict.fromkeys(["state.crop", "sectors.NAME.crop"], To([40, 40.6, -1, 0])),
    "sectors.NAME.regions": To(5, AUTO),
    **within("sectors.NAME.std", {"files": "b/flux.nc", "variable": "other", "units": "nmol/m2/s"}, STD_MAP),
    "sectors.NAME.std.stamp": To("end", STD_MAP),
    **within("sectors.NAME.std", {"total": "20%", "of": "NAME"}, STD_TOTAL),
    **within("sectors.NAME.std", {"region": 1, "elsewhere": "9%"}, STD_TOTAL | {"sectors.NAME.std.of": "NAME"}),
    "sectors.NAME.correlation": To("matern", {"sectors.NAME.length": "50km"}),
    "sectors.NAME.timescale": To("3D", {"state.step": "2D"}),
    **unknown("sectors.NAME.unknown", "time"),
    **unknown("sectors.NAME.unknown_length", None, {"sectors.NAME.length": "50km"}),
    **unknown("sectors.NAME.unknown_timescale", None, {"sectors.NAME.timescale": "3D", "state.step": "2D"}),
    "background.value": To("1900 ppb", along=NO_EDGES),
    **within("background.series", layout("background.series") | {"longest_gap": "1D", "scale": "WMO-X2004A"}, SERIES),
    **within("background.boundary", {"files": "b/edges.nc", "units": "ppt", "stamp": "end", "std": "1%"}),
    **within("background.boundary", {"step": "2D"}, SOLVED_EDGES),
    "background.boundary.timescale": To("3D", SOLVED_EDGES | {"background.boundary.step": "2D"}),
    **unknown("background.boundary.unknown_timescale", None, SOLVED_EDGES | in_steps("background.boundary")),
    **unknown("background.boundary.unknown", "time", SOLVED_EDGES),
    **within("background.offsets", {"std": "9 ppb", "step": "2D", "by_site": False}, OFFSETS),
    "background.offsets.timescale": To("3D", OFFSETS | {"background.offsets.step": "2D"}),
    **unknown("background.offsets.unknown_timescale", None, OFFSETS | in_steps("background.offsets")),
    **unknown("background.offsets.unknown", "site", OFFSETS),
    **within("observations", {"average": "7D", "least_footprints": To(2, {"observations.average": "7D"})}),
    **{"sites": To("B", TWO_SITES), "validation.sites": To("B", TWO_SITES)},
    **within("filters.NAME", {"above": "250 m", "below": "1 km", "missing": "keep", "units": "dam"}, FILTER),
    **within("filters.NAME", {"from_inlet": To(True, {"filters.NAME.above": "250 m"}), "species": "ch4"}, FILTER),
    "filters.NAME.variable": To("local_influence", FILTER, LOCAL),
    "filters.NAME.of": To("observations", FILTER, {"filters.NAME.variable": "other", "filters.NAME.above": 1932}),
    "filters.NAME.directions": To(
        [100, 10], {"filters.NAME.variable": "wind_direction", "filters.NAME.directions": [0, 360]}
    ),
    "filters.NAME.radius": To("90 km", LOCAL),
    "filters.NAME.sites": To("B", FILTER | TWO_SITES),
    **within("gases.NAME", {"mole_fraction": "ppb", "molar_mass": 28, "ratios.NAME.value": "2 mmol/mol"}, GAS),
    **within("gases.NAME.ratios.NAME", {"map": "b/ratios.nc", "variable": "other", "units": "g/kg"}, MAPPED),
    **within("errors", {"floor": "9 ppb", "relative_to": To("observed", {"errors.relative": "20%"})}),
    **within("errors", {"std": "9 ppb", "relative": "20%", "timescale": "2D"}),
    **unknown("errors.unknown", "site"),
    **unknown("errors.unknown_timescale", None, {"errors.timescale": "2D"}),
    **within("imi", {"folder": "b/imi", "prior_error": 0.2, "buffer_error": 0.1, "obs_error": 9, "oh_error": 0.3}),
    **within("imi", {"boundary_error": 3, "retrieval_correlation": 0.1, "transport_error": 1, "lognormal": True}),
    **within("imi", {"inventory": "b/imi.nc", "variable": "other", "units": "umol/m2/s", "stamp": "end"}, INVENTORY),
    **within("imi", {"lower": 0.5, "upper": 1.2}),
    "imi.positive": To("down", INVENTORY),
    **{f"{section}.student_df": 4 for section in ("errors", "imi", "matrices", "regression")},
    **unknown("imi.prior_error_factor", "element"),
    **unknown("imi.obs_error_factor", "orbit"),
    **within("matrices", {"file": "b/m.nc", "forward": "G", "obs": "z", "obs_std": 2, "prior": 2, "prior_std": 2}),
    **within("matrices", {"offset": "z", "obs_labels": "site", "state_labels": "cell", "lognormal": True}),
    **within("matrices", {"lower": 0, "upper": 1.2}),
    **unknown("matrices.prior_std_factor", "state"),
    **unknown("matrices.obs_std_factor", "obs"),
    **within("regression", {"table": "b/table.csv", "response": "z", "predictors": ["z"], "labels": "group"}),
    **within("regression", {"prior_std": 2, "noise_std": 2}),
    # The labels of the state stay as they were.
    "regression.intercept": To(False, along={"regression.predictors": ["intercept", "u"]}),
    **unknown("regression.prior_std_factor", "term"),
    **unknown("regression.noise_std_factor", "group"),
}
# Those of them whose change, with these files, leaves the numbers as they were.
WITHOUT_EFFECT = {
    *("method", "tolerance", "max_iterations", "effective_size", "species", "sectors.NAME.partial"),
    *(f"footprints.{key}" for key in ("site", "height", "allow_inert", "max_level", "top", "radius")),
    *(f"observations.{key}" for key in ("format", "site", "height", "lat", "lon", "scale")),
    *(
        f"background.{key}"
        for key in ("series.format", "series.site", "series.longest_gap", "series.scale", "offsets.by_site")
    ),
    *(f"imi.{key}" for key in ("inventory", "variable", "units", "stamp", "positive")),
    *(f"filters.NAME.{key}" for key in ("below", "species", "radius")),
    *("matrices.obs_labels", "matrices.state_labels", "regression.labels"),
    # Integrating over each Unknown would take too long, so only the problems are compared.
    *(key for key in OF_PROBLEMS if key.endswith(("unknown_length.prior", "unknown_timescale.prior"))),
    *(key for key in OF_PROBLEMS if key.endswith((".by", "_factor.prior", "unknown.prior"))),
} - {"errors.unknown.prior"}

GROUPING = {"by": "time", "frequency": "7D", "table": "b/table.csv"}
OPERATIONS = {"difference": ["a", "b"], "ratio": ["a", "b"]} | dict.fromkeys(["maximum", "minimum", "trend"], "a")
# Keys that bear only on what is computed from the posterior, of which a run reuses nothing.
OF_RESULTS = {
    "scenarios": {"loose": {"gamma": 0.5}},  # whose own reruns test_scenarios.py follows
    "observations.validation": True,  # which needs a second section to leave anything to fit
    **{"output": "elsewhere", "gamma_sweep": [1, 2], "save_mole_fractions": False, "prediction.noise": True},
    **within("totals.NAME", {"mask": "b/regions.nc", "variable": "other", "regions": 1}, {"totals.NAME.mask": "m.nc"}),
    **within("totals.NAME", {"sectors": "NAME", "by_sector": True, "frequency": "1D", "units": "Gg/yr"}),
    **within("aggregates.NAME", GROUPING | {"statistic": "mean", "blocks": "NAME", "factor": 2}),
    "aggregates.NAME.weights": To("u", {"aggregates.NAME.table": "a/table.csv"}),
    **within("derived.NAME", OPERATIONS),
    **within("derived.NAME", {"share": "b", "over": "time", "factor": 2}, {"derived.NAME.share": "a"}),
    "derived.NAME.along": To("time", {"derived.NAME.trend": "a"}),
    **within(
        "derived.NAME",
        {"exceedance": "b", "above": 1, "below": 2},
        {"derived.NAME.exceedance": "a", "derived.NAME.above": 0},
    ),
    **within("worth", GROUPING | {"tables": "total", "count": 2, "hours": [12, 16]}),
    **{"resolution.tables": "total", "derived.NAME.sum": ["a", "b"]},
    "totals.NAME.groups": To({"both": [1, 2]}, {"totals.NAME.mask": "m.nc"}),
    "aggregates.NAME.units": "Tg/yr",
    **within("units", {"state": "nmol/m2/s", "observations": "ppb"}),
    **within("figures", {"format": "png", "width": "83 mm", "dpi": 600, "extent": [40, 41, -1, 0], "log": True}),
    **within("figures", {"units": "kg/km2/yr", "colors": "viridis", "limits": [0, 9]}),
    **within("draws", {"count": 9, "seed": 1, "quantiles": 0.5}),
    **within("checks", {"statistics": "min", "against": "prior"}),
    **within("cross_validation", GROUPING, {"cross_validation.by": "site"}),
    **within("calibration", {"aggregates": "total", "runs": 9, "levels": 0.5, "seed": 1}),
}
