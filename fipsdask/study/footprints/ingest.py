"""Read footprint files into parts of the store, on the cluster. Files that a part already holds are not opened."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import groupby

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import units
from fipsdask.errors import within
from fipsdask.linalg.arrays import Floats, Ints, Sparse, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.matrices import Matrix
from fipsdask.readers.footprint_files.catalog import File, runs
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.readers.footprint_files.reading import FootprintSlab, slabs_of
from fipsdask.readers.gridded.boundaries import BASELINE
from fipsdask.readers.paths import stamp
from fipsdask.runtime.allocator import reuse_large_buffers
from fipsdask.runtime.places import Store
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.sharing import shared
from fipsdask.runtime.tally import counted
from fipsdask.store.arrays import Entry, StoredArray
from fipsdask.store.forward import StoredForward, write_block
from fipsdask.store.manifest import checksum
from fipsdask.store.parts import Part, read_parts, writing_part
from fipsdask.study import sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints import influence
from fipsdask.study.footprints.baselines import Baselines
from fipsdask.study.footprints.receptors import check_layers
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.steps import SECOND, Period

VERSION = version("fipsdask")  # another may read the same files better
FILES_PER_PART = 250
BLOCK_ENTRIES = 2**20  # of footprints, before they are summed


@dataclass(frozen=True)
class Ingested:
    store: Store
    blocks: Sequence[Entry]  # each with the first and the count of its `steps`
    facts: pd.DataFrame  # for each receptor of the survey: its `row` among the blocks, the facts and BASELINE
    parts: frozenset[str]  # the names of those that hold the blocks

    @classmethod
    def joined(cls, each: Sequence[Ingested]) -> Ingested:
        """Return the first, with the blocks of the others after its own."""
        blocks = [block for own in each for block in own.blocks]
        return replace(each[0], blocks=blocks, parts=frozenset().union(*(own.parts for own in each)))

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
    radii: Sequence[float] = ()  # within which local influence is wanted

    @classmethod
    def of(cls, survey: Survey) -> FootprintReader:
        radii = sorted(set(map(influence.radius_of, survey.chosen.local.values())))
        return cls(survey.recipe, survey.baselines, survey.settings.obs_units, survey.settings.gas, radii)

    @property
    def columns(self) -> list[str]:
        """The names of all that is kept of each receptor beside its row."""
        return [*self.recipe.facts, *BASELINE, *map(influence.column_of, self.radii)]

    def signature(self, content: Entry) -> str:
        """Return what changes if a part's rows would, for any reason but its footprints."""
        span = Period(*np.array(content["span"], "M8[s]"))
        edges = None if self.baselines is None else self.baselines.signature(span)
        rows = self.recipe.signature(span, content["has_residuals"], content["has_integrated"])
        return checksum([rows, edges, self.obs_units, self.gas.name, VERSION, *self.radii])

    def layers(self, slab: FootprintSlab, given: str | None) -> Layers:
        """Return some receptors' footprints in the observations' units."""
        return slab.read(self.recipe.sectors[0].grid, f"{self.obs_units}/({units.FLUX})", given)

    def beside(self, slab: FootprintSlab, layers: Layers) -> Floats:
        """Return some receptors' baselines and local influence, if their footprints suit the gas."""
        check_layers(layers, self.gas, slab.file)
        if self.baselines is None:
            edges: Floats = np.zeros((len(layers.is_missing), len(BASELINE)))
        else:
            edges = self.baselines.of(slab.file, slab.which)
        if not self.radii:
            return edges
        lat, lon = (own[slab.which] for own in slab.file.places())
        return np.column_stack(
            [edges, *(influence.local_shares(layers, lat, lon, r, slab.file.path) for r in self.radii)]
        )

    def batches(
        self, jobs: Sequence[FileToRead], stated: dict[str, str | None], others: Sequence[FootprintReader] = ()
    ) -> Iterator[tuple[Layers, list[Floats]]]:
        """Yield the files' layers in batches, with what this reader and the `others` keep `beside` them.

        `stated` gains the units of each file that has a key.
        """
        waiting, kept, entries, by_file = [], [], 0, {job.file: job for job in jobs}
        for k, slab in enumerate(counted(slabs := slabs_of(by_file), lambda slab: slab.count), 1):
            waiting.append(layers := self.layers(slab, (job := by_file[slab.file]).units))
            kept.append([reader.beside(slab, layers) for reader in (self, *others)])
            if job.units is not None and not job.file.is_empty:
                stated[job.key] = layers.units
            if (entries := entries + layers.values.nnz) >= BLOCK_ENTRIES or k == len(slabs):
                yield Layers.stack(waiting), list(map(np.vstack, zip(*kept, strict=True)))
                waiting, kept, entries = [], [], 0


@shared(lambda survey: survey)
def files_to_read(survey: Survey) -> dict[int, FileToRead]:
    """Return the files that have a receptor in the period, by their number."""
    jobs = {}
    for number in survey.receptors["file"].unique().tolist():
        file, given = survey.files[number], survey.settings.footprints[survey.sources[number]].units
        jobs[number] = FileToRead(file, given, checksum([stamp(file.path), repr(file), given]))
    return jobs


def held_and_new(
    readers: Sequence[FootprintReader], jobs: dict[int, FileToRead], store: Store
) -> tuple[list[list[Part]], dict[int, tuple[int, ...]]]:
    """Return the store's parts that serve each reader, and by its number each file that some lack, and which do."""
    wanted = {job.key for job in jobs.values()}
    stored = [part for part in read_parts(store) if wanted.intersection(part.content.get("files", ()))]
    stored.sort(key=lambda part: part.content["span"])  # to read fluxes in order
    parts = [[part for part in stored if part.content["recipe"] == own.signature(part.content)] for own in readers]
    held = [{key for part in own for key in part.content["files"]} for own in parts]
    lacking = {number: tuple(k for k, own in enumerate(held) if job.key not in own) for number, job in jobs.items()}
    return parts, {number: which for number, which in lacking.items() if which}


def ingest(surveys: Sequence[Survey], store: Store) -> list[Ingested]:
    """Return the rows of each of some surveys of the same footprints on one grid. A file is read once for them all."""
    readers, jobs = [FootprintReader.of(own) for own in surveys], files_to_read(survey := surveys[0])
    parts, new = held_and_new(readers, jobs, store)
    for written in write_parts([(jobs[k], survey.sources[k], which) for k, which in new.items()], readers, store):
        for k, part in written.items():
            parts[k].append(part)
    _check_units(parts[0], survey, jobs)
    return [_joined(own, reader, survey, jobs, store) for own, reader in zip(parts, readers, strict=True)]


def write_parts(
    new: Sequence[tuple[FileToRead, int, tuple[int, ...]]], readers: Sequence[FootprintReader], store: Store
) -> list[dict[int, Part]]:
    """Read files, each with its section and the numbers of the readers that lack it. Return the parts by reader."""
    if not new:
        return []
    most, tasks = min(FILES_PER_PART, -(-len(new) // Resources.current().slots)), []
    for (_, which), alike in groupby(new, lambda each: each[1:]):
        listed = [job for job, _, _ in alike]
        tasks += [(listed[run], which) for run in runs([job.file for job in listed], most)]
    expect_rows("read footprints", sum(job.file.count for job, _, _ in new))
    with Scratch() as scratch:
        return scratch.map("read footprints", _write_parts, tasks, readers, store)


def _check_units(parts: Sequence[Part], survey: Survey, jobs: dict[int, FileToRead]) -> None:
    """Refuse a `units` key that corrects some of a section's files and not others."""
    stated = {key: own for part in parts for key, own in part.content["units"].items()}
    for source, numbers in groupby(sorted(jobs), survey.sources.__getitem__):
        own = {jobs[k].file.path: stated[jobs[k].key] for k in numbers if jobs[k].key in stated}
        with within("footprints"):
            given = survey.settings.footprints[source].units
            units.in_force(given, own, lambda text: units.factor(text, f"{units.MOLE_FRACTION}/({units.FLUX})", ""))


def _write_parts(
    task: tuple[Sequence[FileToRead], Sequence[int]], readers: Sequence[FootprintReader], store: Store
) -> dict[int, Part]:
    """Read some files, and write a part for each of the readers that the task numbers."""
    reuse_large_buffers()
    jobs, which = task
    first, *others = readers = [readers[k] for k in which]
    with ExitStack() as stack:
        writers = [stack.enter_context(writing_part(store)) for _ in readers]
        blocks, facts = [list[Entry]() for _ in readers], [list[Floats]() for _ in readers]
        times, has_residuals, has_integrated, stated = [], False, False, dict[str, str | None]()
        for number, (layers, beside) in enumerate(first.batches(jobs, stated, others)):
            for k, reader in enumerate(readers):
                factor = units.factor(first.obs_units, reader.obs_units, "")
                rows = reader.recipe.rows(layers if factor == 1 else replace(layers, values=factor * layers.values))
                about = {"width": rows.values.shape[1], "steps": [rows.steps.start, len(rows.steps)]}
                blocks[k].append(write_block(writers[k], number, Block.of(rows.values)) | about)
                facts[k].append(np.hstack([rows.facts, beside[k]]))
            starts, ends = layers.spans.starts, layers.spans.ends
            times += [starts.min(), max(ends.max(), starts.max() + SECOND)] if len(starts) else []
            has_residuals |= bool(layers.spans.is_residual.any())
            has_integrated |= bool(layers.spans.is_integrated.any())
        span = np.array([min(times), max(times)] if times else [0, 1], "M8[s]").astype(np.int64).tolist()
        firsts = offsets([job.file.count for job in jobs]).tolist()
        for k, writer in enumerate(writers):
            writer.content.update(
                files={job.key: start for job, start in zip(jobs, firsts, strict=False)},
                blocks=blocks[k],
                facts=writer.array("facts", np.vstack(facts[k])),
                span=span,
                has_residuals=has_residuals,
                has_integrated=has_integrated,
                units=stated,
            )
            writer.content["recipe"] = readers[k].signature(writer.content)
    return {k: Part(writer.group, writer.content) for k, writer in zip(which, writers, strict=True)}


def _joined(
    parts: Sequence[Part], reader: FootprintReader, survey: Survey, jobs: dict[int, FileToRead], store: Store
) -> Ingested:
    parts = sorted(parts, key=lambda part: (part.content["span"], list(part.content["files"])))
    tables = [StoredArray(store, part.content["facts"], "what is known of some footprints").load() for part in parts]
    starts = {
        key: start + within
        for part, start in zip(parts, offsets([len(table) for table in tables]), strict=False)
        for key, within in part.content["files"].items()
    }
    first = survey.receptors["file"].map({number: starts[job.key] for number, job in jobs.items()})
    rows = (first + survey.receptors["position"]).to_numpy(np.int64)
    facts = np.vstack([np.zeros((0, len(reader.columns))), *tables])[rows]
    frame = pd.DataFrame(facts, survey.receptors.index, reader.columns).assign(row=rows)
    blocks = [block for part in parts for block in part.content["blocks"]]
    return Ingested(store, blocks, frame, frozenset(part.name for part in parts))


@shared(lambda reader, job: (reader.recipe.sectors[0].grid.key, reader.obs_units, job))
def first_of(reader: FootprintReader, job: FileToRead) -> Layers:
    """Return a file's first footprint, as a sample."""
    return reader.layers(FootprintSlab(job.file, slice(0, 1)), job.units)


def sampled(survey: Survey) -> tuple[np.timedelta64, int]:
    """Return how far footprints reach back in time, and the entries in a row of H, judged from three of them."""
    reader, jobs = replace(FootprintReader.of(survey), baselines=None), list(files_to_read(survey).values())
    reach, entries = 0 * SECOND, 1
    for job in {jobs[k] for k in (0, len(jobs) // 2, -1)} if jobs else ():
        reader.beside(FootprintSlab(job.file, slice(0, 1)), layers := first_of(reader, job))
        sizes.check_state(survey.recipe, starts := layers.spans.starts)
        entries = max(entries, survey.recipe.rows(layers).values.nnz)
        reach = max(reach, np.ptp(starts)) if len(starts) else reach
    return reach, entries
