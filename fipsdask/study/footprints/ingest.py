"""Read footprint files into parts of the store, on the cluster. Files that a part already holds are not opened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import units
from fipsdask.linalg.arrays import Floats, Ints, Sparse, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Matrix, arrange
from fipsdask.readers.footprint_files.catalog import File, runs
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.readers.footprint_files.reading import FootprintSlab, slabs_of
from fipsdask.readers.gridded.boundaries import BASELINE
from fipsdask.readers.paths import stamp
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.tally import counted
from fipsdask.store.arrays import Entry, StoredArray
from fipsdask.store.forward import StoredForward, write_block
from fipsdask.store.manifest import checksum
from fipsdask.store.parts import Part, read_parts, writing_part
from fipsdask.study import sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints.baselines import Baselines
from fipsdask.study.footprints.receptors import check_layers
from fipsdask.study.footprints.recipe import FACTS, Recipe
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.settings.text import within
from fipsdask.study.steps import SECOND, Period

VERSION = version("fipsdask")  # another may read the same files better
FILES_PER_PART = 250
BLOCK_ENTRIES = 2**20  # of footprints, before they are summed


@dataclass(frozen=True)
class Ingested:
    store: Path
    blocks: Sequence[Entry]  # each with the first and the count of its `steps`
    facts: pd.DataFrame  # for each receptor of the survey: its `row` among the blocks, FACTS and BASELINE

    def forward(self, rows: Ints, emissions: Emissions, added: Sparse, is_shared: bool) -> Matrix:
        """Return some of the rows as H, with their columns moved to the state's, and `added` to them."""
        edges = offsets([block["rows"] for block in self.blocks])
        used, ranks = np.unique(np.searchsorted(edges, rows, "right") - 1, return_inverse=True)
        blocks = [dict(self.blocks[k]) for k in used.tolist()]
        for block in blocks:
            block["moves"] = emissions.moves(*block.pop("steps"))
        starts = offsets([block["rows"] for block in blocks])
        rows, places = rows - edges[used][ranks] + starts[ranks], added.tocoo()
        added = sparse.csr_array((places.data, (rows[places.row], places.col)), (starts[-1], added.shape[1]))
        return arrange(StoredForward(self.store, blocks, added.shape[1], is_shared, added if added.nnz else None), rows)


@dataclass(frozen=True)
class FileToRead:
    """A file, and what changes if its rows would for a reason of its own."""

    file: File
    units: str | None
    key: str


@dataclass(frozen=True, eq=False)
class FootprintReader:
    recipe: Recipe
    baselines: Baselines | None
    obs_units: str
    gas: units.Gas

    @classmethod
    def of(cls, survey: Survey) -> FootprintReader:
        return cls(survey.recipe, survey.baselines, survey.settings.obs_units, survey.settings.gas)

    def signature(self, content: Entry) -> str:
        """Return what changes if a part's rows would, for any reason but its footprints."""
        span = Period(*np.array(content["span"], "M8[s]"))
        edges = None if self.baselines is None else self.baselines.signature(span)
        rows = self.recipe.signature(span, content["has_residuals"], content.get("has_integrated", False))
        return checksum([rows, edges, self.obs_units, self.gas.name, VERSION])

    def layers(self, slab: FootprintSlab, given: str | None) -> tuple[Layers, Floats]:
        """Return some receptors' footprints in the observations' units, and their baselines."""
        layers = slab.read(self.recipe.sectors[0].grid, f"{self.obs_units}/({units.FLUX})", given)
        check_layers(layers, self.gas, slab.file.path)
        if self.baselines is None:
            return layers, np.zeros((len(layers.is_missing), len(BASELINE)))
        return layers, self.baselines.of(slab.file, slab.which)

    def batches(self, jobs: Sequence[FileToRead], stated: dict[str, str | None]) -> Iterator[tuple[Layers, Floats]]:
        """Yield the files' layers and baselines in batches, and note in `stated` the units of each that has a key."""
        waiting, entries, by_file = [], 0, {job.file: job for job in jobs}
        for k, slab in enumerate(counted(slabs := slabs_of(by_file), lambda slab: slab.count), 1):
            waiting.append(self.layers(slab, (job := by_file[slab.file]).units))
            if job.units is not None and not job.file.is_empty:
                stated[job.key] = waiting[-1][0].units
            if (entries := entries + waiting[-1][0].values.nnz) >= BLOCK_ENTRIES or k == len(slabs):
                yield Layers.stack([layers for layers, _ in waiting]), np.vstack([edges for _, edges in waiting])
                waiting, entries = [], 0


def files_to_read(survey: Survey) -> dict[int, FileToRead]:
    """Return the files that have a receptor in the period, by their number."""
    jobs = {}
    for number in survey.receptors["file"].unique().tolist():
        file, given = survey.files[number], survey.settings.footprints[survey.sources[number]].units
        jobs[number] = FileToRead(file, given, checksum([stamp(file.path), repr(file), given]))
    return jobs


def ingest(survey: Survey, store: Path) -> Ingested:
    reader, jobs = FootprintReader.of(survey), files_to_read(survey)
    wanted = {job.key for job in jobs.values()}
    parts = [
        part
        for part in sorted(read_parts(store), key=lambda part: part.content.get("span", []))  # to read fluxes in order
        if wanted.intersection(part.content.get("files", ()))
        and part.content["recipe"] == reader.signature(part.content)
    ]
    held = {key for part in parts for key in part.content["files"]}
    new = [number for number, job in jobs.items() if job.key not in held]
    most, tasks = min(FILES_PER_PART, -(-len(new) // Resources.current().slots)), []
    for _, own in groupby(new, survey.sources.__getitem__):
        listed = [jobs[number] for number in own]
        tasks += [listed[run] for run in runs([job.file for job in listed], most)]
    expect_rows("read footprints", sum(jobs[number].file.count for number in new))
    with Scratch() as scratch:
        parts += scratch.map("read footprints", _write_part, tasks, reader, store)
    _check_units(parts, survey, jobs)
    return _joined(
        sorted(parts, key=lambda part: (part.content["span"], list(part.content["files"]))), survey, jobs, store
    )


def _check_units(parts: Sequence[Part], survey: Survey, jobs: dict[int, FileToRead]) -> None:
    """Refuse a `units` key that corrects some of a section's files and not others."""
    stated = {key: own for part in parts for key, own in part.content["units"].items()}
    for source, numbers in groupby(sorted(jobs), survey.sources.__getitem__):
        own = {jobs[k].file.path: stated[jobs[k].key] for k in numbers if jobs[k].key in stated}
        with within("footprints"):
            given = survey.settings.footprints[source].units
            units.in_force(given, own, lambda text: units.factor(text, f"{units.MOLE_FRACTION}/({units.FLUX})", ""))


def _write_part(jobs: Sequence[FileToRead], reader: FootprintReader, store: Path) -> Part:
    with writing_part(store) as writer:
        blocks, facts, times, has_residuals, has_integrated = [], [], [], False, False
        stated: dict[str, str | None] = {}
        for number, (layers, edges) in enumerate(reader.batches(jobs, stated)):
            rows = reader.recipe.rows(layers)
            about = {"width": rows.values.shape[1], "steps": [rows.steps.start, len(rows.steps)]}
            blocks.append(write_block(writer, number, Block.of(rows.values)) | about)
            facts.append(np.hstack([rows.facts, edges]))
            starts, ends = layers.spans.starts, layers.spans.ends
            times += [starts.min(), max(ends.max(), starts.max() + SECOND)] if len(starts) else []
            has_residuals |= bool(layers.spans.is_residual.any())
            has_integrated |= bool(layers.spans.is_integrated.any())
        span = np.array([min(times), max(times)] if times else [0, 1], "M8[s]").astype(np.int64).tolist()
        firsts = offsets([job.file.count for job in jobs]).tolist()
        writer.content.update(
            files={job.key: start for job, start in zip(jobs, firsts, strict=False)},
            blocks=blocks,
            facts=writer.array("facts", np.vstack(facts)),
            span=span,
            has_residuals=has_residuals,
            has_integrated=has_integrated,
            units=stated,
        )
        writer.content["recipe"] = reader.signature(writer.content)
    return Part(writer.group, writer.content)


def _joined(parts: Sequence[Part], survey: Survey, jobs: dict[int, FileToRead], store: Path) -> Ingested:
    tables = [StoredArray(store, part.content["facts"], "what is known of some footprints").load() for part in parts]
    starts = {
        key: start + within
        for part, start in zip(parts, offsets([len(table) for table in tables]), strict=False)
        for key, within in part.content["files"].items()
    }
    first = survey.receptors["file"].map({number: starts[job.key] for number, job in jobs.items()})
    rows = (first + survey.receptors["position"]).to_numpy(np.int64)
    facts = np.vstack([np.zeros((0, len(FACTS) + len(BASELINE))), *tables])[rows]
    frame = pd.DataFrame(facts, survey.receptors.index, [*FACTS, *BASELINE]).assign(row=rows)
    return Ingested(store, [block for part in parts for block in part.content["blocks"]], frame)


def sampled(survey: Survey) -> tuple[np.timedelta64, int]:
    """Return how far footprints reach back in time, and the entries in a row of H, judged from three of them."""
    reader, jobs = replace(FootprintReader.of(survey), baselines=None), list(files_to_read(survey).values())
    reach, entries = 0 * SECOND, 1
    for job in {jobs[k] for k in (0, len(jobs) // 2, -1)} if jobs else ():
        layers, _ = reader.layers(FootprintSlab(job.file, slice(0, 1)), job.units)
        sizes.check_state(survey.recipe, starts := layers.spans.starts)
        entries = max(entries, survey.recipe.rows(layers).values.nnz)
        reach = max(reach, np.ptp(starts)) if len(starts) else reach
    return reach, entries
