"""What one scenario came to. It is kept beside the scenario's tables, so that a later run need not solve it again."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from fipsdask.pipeline.job import Job
from fipsdask.pipeline.output import Files, digest_of
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.posterior.posterior import Posterior
from fipsdask.readers.paths import as_path
from fipsdask.runtime.cache import writing_file
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.study.scenarios import FOLDER

FILE = "outcome.json"
MOMENTS = ("prior_mean", "prior_std", "posterior_mean", "posterior_std")


class Moments(BaseModel):
    """A table of totals or an aggregate, by column."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    labels: dict[str, list[str]]
    values: dict[str, list[float]]
    units: str


class Outcome(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    totals: dict[str, Moments]
    observations: int
    left_out: list[tuple[str, str, int]]  # what, why, and how many
    notes: list[str]
    reduced_chi2: float
    method: str
    parts: list[str]  # of the store, which hold its H
    inputs: str = ""
    files: dict[str, str] = {}  # the checksum of each table
    folder: Store = Path()  # that holds them

    @classmethod
    def of(cls, job: Job, posterior: Posterior, tables: Mapping[str, ResultTable]) -> Outcome:
        used = len(job.problem.obs)
        return cls(
            totals={name: _moments(tables[name]) for name in job.aggregates},
            observations=used,
            left_out=[(what, why, int(count)) for (what, why), count in job.built.left_out.items() if count],
            notes=list(job.built.notes),
            reduced_chi2=posterior.reduced_chi2 if used else float("nan"),
            method=posterior.method,
            parts=sorted(job.built.parts),
        )

    @classmethod
    def read(cls, folder: Store, inputs: str) -> Outcome | None:
        """Return the outcome in a folder, if it is of these inputs and its tables are whole."""
        with suppress(OSError, ValidationError):
            kept = cls.model_validate_json((folder / FILE).read_bytes())
            if kept.inputs == inputs and all(
                digest_of(as_path(folder / name)) == own for name, own in kept.files.items()
            ):
                return kept.model_copy(update={"folder": folder})
        return None

    def to_publish(self, name: str) -> Files:
        """Return the tables, as those of the scenario of this name."""
        return {f"{FOLDER}/{name}/{file}": partial(shutil.copyfile, as_path(self.folder / file)) for file in self.files}

    def kept(self, folder: Store, inputs: str, tables: Mapping[str, ResultTable]) -> Outcome:
        """Write the tables into a folder, and last this outcome."""
        remove_tree(folder)
        folder.mkdir(parents=True)
        files = {}
        for name, table in tables.items():
            with writing_file(folder / f"{name}.csv") as file:
                table.to_csv(file)
                files[f"{name}.csv"] = digest_of(file)
        found = self.model_copy(update={"inputs": inputs, "files": files, "folder": folder})
        (folder / FILE).write_text(found.model_dump_json(exclude={"folder"}), "utf-8")
        return found


def _moments(table: ResultTable) -> Moments:
    labels = {str(name): column.tolist() for name, column in table.labels.items()}
    return Moments(labels=labels, values={name: table.values[name].tolist() for name in MOMENTS}, units=table.units)
