"""Which files of an IMI run's folder make up its inversion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.readers.imi_run.config import Config, day

SUBFOLDERS = ("", "inversion", "data_converted", "inversion/data_converted")
# Where there are two names, the second is that before IMI 2.3.
ORBITS = ("_GCtoSatellite.pkl", "_GCtoTROPOMI.pkl")
OBSERVED = ("obs_satellite.npz", "obs_ch4_tropomi.npz")
BACKGROUND = ("gc_bkgd.npz", "gc_ch4_bkgd.npz")
K, VARIANCES = "full_jacobian_K.npz", "so_super.npz"
STATE_VECTOR, PERIODS = "StateVector.nc", "periods.csv"
REFERENCE, RESCALING = "data_converted_reference", "jacobian_scale_factors.npy"
CORRELATIONS = "prior_norm_error_covariance.npz"


@dataclass(frozen=True)
class Folder:
    root: Path  # of the whole run
    base: Path  # which holds one inversion, itself or in its SUBFOLDERS
    kalman_period: int | None
    config_file: Path | None
    config: Config

    @classmethod
    def open(cls, folder: Path) -> Folder:
        """Start from the run's folder, from one of its SUBFOLDERS, or from a period of a Kalman filter."""
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the folder of an IMI run.")
        folder = folder.resolve()
        base = folder.parent if folder.name in ("data_converted", "kf_inversions") else folder
        root, number = base.parent if base.name == "inversion" else base, None
        if base.parent.name == "kf_inversions" and (match := re.fullmatch(r"period(\d+)", base.name)):
            root, number = base.parents[1], int(match[1])
        file = _config_in(base) or _config_in(root)
        config = Config.read(file) if file else Config()
        if number is None and (config.is_kalman or (file is None and (root / "kf_inversions").is_dir())):
            return cls.open(_only_period(root))
        found = cls(root, base, number, file, config)
        if not found.orbits and not found.find(K):
            raise InputError(
                f"There is neither {K} nor any *{ORBITS[0]} or *{ORBITS[1]} in {base} or its subfolders "
                f"{list(SUBFOLDERS[1:])}. Give the folder of an IMI run whose Jacobian is complete."
            )
        return found

    def find(self, *names: str) -> Path | None:
        places = [*(self.base / below for below in SUBFOLDERS), self.root]
        return next((place / name for name in names for place in places if (place / name).exists()), None)

    def require(self, *names: str, why: str = "") -> Path:
        if (found := self.find(*names)) is None:
            raise InputError(
                f"There is no {' or '.join(names)} in {self.base} or its subfolders {list(SUBFOLDERS[1:])}{why}. "
                "Put it there."
            )
        return found

    def require_for(self, key: str, name: str) -> Path:
        return self.require(name, why=f", but {self.config_file} has {key}: true, which needs it")

    @cached_property
    def orbits(self) -> list[Path]:
        return next(filter(None, (orbits_in(self.base / below) for below in SUBFOLDERS)), [])

    @property
    def is_lognormal_run(self) -> bool:
        """Whether IMI ran with LognormalErrors. Only then does it write the npz files and a second set of orbits."""
        if "is_lognormal" in self.config.model_fields_set:
            return self.config.is_lognormal
        return bool(self.find(K, "data_converted_prior"))

    @property
    def is_merged(self) -> bool:
        """Whether to read the npz files, rather than the orbit files."""
        return bool(self.find(K)) and (self.is_lognormal_run or not self.orbits)

    @property
    def is_precomputed(self) -> bool:
        """Whether K is another run's. In IMI 1 the key only means that the run's own files are used again."""
        if self.config_file is None:
            return bool(self.find(RESCALING))
        return self.config.is_precomputed and not self.config.is_release_1

    @property
    def has_old_names(self) -> bool:
        return bool(self.find(OBSERVED[1])) or any(path.name.endswith(ORBITS[1]) for path in self.orbits)

    @property
    def state_vector(self) -> Path:
        """A Kalman filter that clusters anew in each period leaves only the last one's in the usual place."""
        archived = self.root / f"archive_sv/StateVector_{self.kalman_period}.nc"
        return archived if archived.is_file() else self.require(STATE_VECTOR)

    @property
    def kalman_scale(self) -> Path | None:
        """The map by which a Kalman filter turned the inventory into this period's prior."""
        return self.root / f"archive_sf/prior_sf_period{self.kalman_period}.nc" if self.kalman_period else None

    @cached_property
    def period(self) -> tuple[datetime | None, datetime | None]:
        if self.kalman_period is None or (self.config_file is None and not self.find(PERIODS)):
            return self.config.start, self.config.end
        path = self.require_for("KalmanMode", PERIODS)
        try:
            start, end = pd.read_csv(path, dtype=str).iloc[self.kalman_period - 1, :2]
            return day(start), day(end)
        except ValueError, IndexError:
            raise InputError(f"{path} lacks the dates of period {self.kalman_period}. Restore IMI's file.") from None

    def prior_emissions(self, start: datetime | None, end: datetime | None) -> list[Path]:
        """Return HEMCO's files of the days of a period."""
        if self.config.is_release_1 and (first := self.config.start):  # which takes the first day for all
            path = self.root / f"jacobian_runs/{self.config.name}_0000/OutputDir"
            return sorted(path.glob(f"HEMCO_diagnostics.{first:%Y%m%d}0000.nc"))
        files = sorted((self.root / "hemco_prior_emis/OutputDir").glob("HEMCO_sa_diagnostics.*.nc"))
        return within(files, start, end)

    @property
    def paths(self) -> set[Path]:
        """Every file on which the result can depend."""
        names = [K, *OBSERVED, *BACKGROUND, VARIANCES, PERIODS, RESCALING, CORRELATIONS]
        found = [self.config_file, self.state_vector, self.kalman_scale, *map(self.find, names)]
        found += [] if self.is_merged else self.orbits
        found += orbits_in(reference) if (reference := self.find(REFERENCE)) else []
        return {path for path in (*found, *self.prior_emissions(None, None)) if path and path.is_file()}


def orbits_in(folder: Path) -> list[Path]:
    return sorted(path for ending in ORBITS for path in folder.glob(f"[!.]*{ending}"))


def within(paths: Sequence[Path], start: datetime | None, end: datetime | None) -> list[Path]:
    """Return the files whose names begin on a day of the period, and those whose names have no date."""

    def is_within(path: Path) -> bool:
        match = re.search(r"(?<!\d)((?:19|20)\d{6})(\d{4})?(?!\d)", path.name)
        if pd.isna(date := pd.to_datetime(match[1] if match else "", format="%Y%m%d", errors="coerce")):
            return True
        return (start is None or date.date() >= start.date()) and (end is None or date < end)

    return list(filter(is_within, paths))


def _config_in(folder: Path) -> Path | None:
    if (own := folder / f"config_{folder.name}.yml").is_file():
        return own
    found = sorted(folder.glob("config_*.yml")) or sorted(folder.glob("config.yml"))
    if len(found) > 1:
        raise InputError(
            f"{folder} holds the configs {[path.name for path in found]}. Keep only the one that the run was made with."
        )
    return found[0] if found else None


def _only_period(root: Path) -> Path:
    periods = sorted(path for path in root.glob("kf_inversions/period*") if re.fullmatch(r"period\d+", path.name))
    if len(periods) != 1 or periods[0].is_symlink():
        raise InputError(
            f"{root} is a run with KalmanMode, and has {len(periods)} periods. Each is an inversion of its own, whose "
            f"prior GEOS-Chem made from the one before. Give one as the folder: {root / 'kf_inversions/period1'}."
        )
    return periods[0]
