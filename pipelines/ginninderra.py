"""Estimate the rate of the 2015 Ginninderra methane release with a Gaussian plume. See docs/nonlinear.md.

    python pipelines/ginninderra.py FOLDER

FOLDER holds GA-inversion-data-1.csv and GA-inversion-data-2.csv, from github.com/Lcartwright94/BayesianAT.
The data are Geoscience Australia's (doi 10.26186/5cb7f14abd710, CC BY 4.0), as prepared by Cartwright et al. (2019).
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import constants, stats

import fipsdask as fd

METERED = {"GA-inversion-data-1.csv": 5.8, "GA-inversion-data-2.csv": 5.0}  # g/min
SOURCE_HEIGHTS = np.array([[0.3], [-0.3]])  # m: the source, and its mirror image below the ground
MOLAR_MASS = 16.04  # g/mol
LEAST_WIND = 2.0  # m/s: in calmer air a plume has no steady direction

# The stability classes A to F by one over the Obukhov length, and by how many metres a plume grows in each metre that
# it travels. These are Briggs's rates for open country, which are nearly constant over the first 100 m.
CLASS_EDGES = [-0.12, -0.06, -0.02, 0.02, 0.07]
WIDENING = np.array([0.22, 0.16, 0.11, 0.08, 0.06, 0.04])
DEEPENING = np.array([0.20, 0.12, 0.08, 0.06, 0.03, 0.016])


def read(path: Path, metered: float) -> pd.DataFrame:
    """Return the towers' five-minute records from while the gas was flowing and the wind was blowing."""
    table = pd.read_csv(path, parse_dates=["Time"])
    is_tower = table["x2"].isna()  # the other instruments measure along a path, which has a second end
    is_flowing = (table["release_rate"] - metered).abs() < 0.1
    return table[is_tower & is_flowing & (table["wind_speed"] >= LEAST_WIND)]


class Plume:
    """The hourly mean enhancement in ppm at each tower, from a source on flat ground that reflects the gas."""

    def __init__(self, records: pd.DataFrame, hour_of: np.ndarray) -> None:
        east, north = records["x1"] - records["source_x"], records["y1"] - records["source_y"]
        towards = np.radians(records["wind_dir"] + 180)  # the file says where the wind comes from
        along = east * np.sin(towards) + north * np.cos(towards)
        across = east * np.cos(towards) - north * np.sin(towards)
        ppm = 1e6 * constants.R * records["air_temp"] / records["air_pressure"] / MOLAR_MASS  # in one g/m³
        stability, downwind = np.digitize(1 / records["L"], CLASS_EDGES), (along > 0).to_numpy()
        columns = [across, records["z"], WIDENING[stability] * along, DEEPENING[stability] * along]
        self.across, self.height, self.width, self.depth = np.array(columns)[:, downwind]
        self.counts, self.hour_of = np.bincount(hour_of), hour_of[downwind]
        self.dilution = (ppm / 60 / records["wind_speed"]).to_numpy()[downwind]

    def __call__(self, rate: float, wider: float, deeper: float) -> np.ndarray:
        return self._hourly(self._terms(rate, wider, deeper)[0])

    def derivatives(self, rate: float, wider: float, deeper: float) -> list[np.ndarray]:
        """Return the derivatives along the logs of the three numbers."""
        terms, sideways, upwards = self._terms(rate, wider, deeper)
        return [self._hourly(terms * slope) for slope in (1, sideways - 1, upwards - 1)]

    def _terms(self, rate: float, wider: float, deeper: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ppm from the source and from its mirror image, and the squared distances from their axes."""
        width, depth = wider * self.width, deeper * self.depth
        sideways, upwards = (self.across / width) ** 2, ((self.height - SOURCE_HEIGHTS) / depth) ** 2
        return rate * self.dilution / (2 * np.pi * width * depth) * np.exp(-(sideways + upwards) / 2), sideways, upwards

    def _hourly(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.hour_of, terms.sum(axis=0), len(self.counts)) / self.counts


def problem_of(records: pd.DataFrame) -> fd.Problem:
    hours = records.groupby([records["inst_name"].rename("tower"), records["Time"].dt.floor("h").rename("time")])
    measured, plume = hours["Concentration"].mean(), Plume(records, hours.ngroup().to_numpy())
    tower_of, towers = measured.index.get_level_values("tower").factorize()
    guess = pd.Series({"rate": 10.0, "wider": 1.0, "deeper": 1.0}).rename_axis("name")
    background = pd.Series(1.8, towers.rename("tower"))
    # The data know rate / deeper better than either. That ridge is straight in the logs, which the state holds.
    log_std = pd.Series([1.5, 0.5, 0.5], guess.index)
    logs = np.log(guess) - log_std**2 / 2
    prior = fd.Vector.concat([fd.Vector.from_series(logs, "plume"), fd.Vector.from_series(background, "background")])
    rows = fd.Space({"ch4": measured.index})

    def model(state: np.ndarray) -> np.ndarray:
        return plume(*np.exp(state[:3])) + state[3:][tower_of]

    def jacobian(state: np.ndarray) -> np.ndarray:
        return np.column_stack([*plume.derivatives(*np.exp(state[:3])), np.eye(len(towers))[tower_of]])

    # A plume model errs most where it predicts most. The errors have an unknown factor on these sizes.
    sizes = 0.05 + 0.5 * plume(*guess)
    factor = fd.Unknown("error", stats.halfnorm(scale=2))
    return fd.Problem(
        prior=prior,
        prior_cov={
            "plume": fd.Independent().with_std(log_std),
            "background": fd.Independent().with_std(0.2),
        },
        obs=fd.Vector(measured.to_numpy(), rows),
        obs_cov=fd.StudentT(fd.Independent().with_std(factor * sizes), df=4),
        forward=fd.Nonlinear(model, rows, prior.space, jacobian),
    )


def invert(path: Path, metered: float, sample: bool = False) -> pd.DataFrame:
    """Return the median and the 95% interval of the rate and of the factors on the plume's width and depth."""
    posterior = fd.solve(problem_of(read(path, metered)), sample=sample, effective_size=400)
    print(posterior)
    return np.exp(posterior.draws(1000, seed=1)["plume"].compute()).quantile([0.025, 0.5, 0.975], "draw").to_pandas().T


if __name__ == "__main__":
    for name, rate in METERED.items():
        print(f"{name}, metered at {rate} g/min\n{invert(Path(sys.argv[1]) / name, rate).round(2)}\n")
