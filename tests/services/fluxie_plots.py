"""Draw FLUXIE's plots of a run, and save the numbers that it read. This runs in FLUXIE's own environment.

Usage: python fluxie_plots.py OUTPUT/fluxie FIGURES
"""

import json
import sys
from pathlib import Path

import geopandas
import matplotlib.pyplot as plt
import shapely
from fluxie import config as style
from fluxie.io import read_config_files, read_model_output
from fluxie.operators.mf import stats_mf
from fluxie.operators.select import slice_flux, slice_mf
from fluxie.plots import utils
from fluxie.plots.flux_map import plot_flux_map
from fluxie.plots.flux_timeseries import plot_country_flux, plot_country_sector_flux_bar
from fluxie.plots.mf_stats import plot_stats_mf
from fluxie.plots.mf_timeseries import plot_mf_timeseries, plot_sites_timeseries

# In place of the outlines that it would download.
utils.load_countries_shape = lambda *_: geopandas.GeoDataFrame(geometry=[shapely.box(-0.9, 40.2, 0.4, 40.7)])

folder, figures = map(Path, sys.argv[1:])
models, span, config = ["fipsdask"], ("2024-01-01", "2025-01-01"), read_config_files(folder / "configs")
colors, labels = style.set_model_colors(models), style.set_model_labels(models, config, True)
looks = {"model_colors": colors, "model_labels": labels, "config_data": config}


def read(kind, **options):
    return read_model_output(folder, kind, "ch4", models, config, period="monthly", **options)


def save(name):
    plt.savefig(figures / f"{name}.png", dpi=60, bbox_inches="tight")


hill = slice_mf(read("concentration"), *span, site="Hill", mf_units_print="ppb")
notes = {"species": "ch4", "site": "Hill", "annotate_coords": style.set_print_settings(), **looks}
plot_mf_timeseries(hill, **notes)
save("series")
plot_mf_timeseries(hill, include={"mf_observed": None, "mf_prior": None, "mf_bc_posterior": None}, **notes)
save("baseline")

fractions = slice_mf(read("concentration"), *span, mf_units_print="ppb")
plot_sites_timeseries(fractions, "mf_observed", "ch4", *span, **looks)
save("sites")
stats = stats_mf(fractions, "posterior_above_BC")
plot_stats_mf(
    stats, ["pearson", "bias", "crmse"], "ch4", colors, labels, config, "ppb", "posterior_above_BC", None, *span
)
save("statistics")

fluxes = slice_flux(read("flux", add_sites_to_flux=True), config, *span, "ch4", "kg km-2 yr-1", "Tg yr-1")
chart = plot_flux_map(fluxes, "ch4", config_data=config, model_labels=labels, add_sites=True)
save("maps")
config["regions_info"]["regions"]["BOTH"] = "ESP-FRA"
_, countries = plot_country_flux(fluxes, "ch4", ["ESP", "FRANCE", "BOTH"], **looks, return_res=True)
save("countries")
_, bars = plot_country_sector_flux_bar(
    fluxes, "ch4", "ESP", **looks, plot_inventory_or_prior="prior", sectors=["agriculture", "waste"]
)
save("sectors")

stats.to_csv(figures / "statistics.csv")
countries.to_csv(figures / "countries.csv")
bars.to_csv(figures / "sectors.csv")
mesh, _outlines, *sites = chart.axes[1].collections
shown = {"posterior": mesh.get_array().tolist(), "sites": [site.get_offsets()[0].tolist() for site in sites]}
(figures / "map.json").write_text(json.dumps(shown))
