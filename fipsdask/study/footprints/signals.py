"""Choose basis regions from the signal that each cell gives the observations: its footprints times its flux.

This takes a pass over the footprints of its own. The sums of each few files are kept, so a later run reads only others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.readers.footprint_files.catalog import runs
from fipsdask.readers.paths import stamp
from fipsdask.runtime.allocator import reuse_large_buffers
from fipsdask.runtime.places import Store
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.sharing import shared
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Checkpoints, read_checkpoints
from fipsdask.store.manifest import checksum
from fipsdask.study.footprints.ingest import VERSION, FileToRead, FootprintReader, files_to_read
from fipsdask.study.footprints.meeting import fluxes_met
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.settings.fluxes import InventoryFiles

STAGE = "choose regions"
FILES_PER_SUM = 50  # whatever the cluster, since the order of a sum decides its last digits


@dataclass(frozen=True, eq=False)
class Batch:
    jobs: Sequence[FileToRead]
    is_observed: np.ndarray  # for each of their receptors

    @property
    def name(self) -> str:
        return checksum([[job.key for job in self.jobs], digest(self.is_observed)])


@shared(lambda survey, folder: survey)
def with_regions(survey: Survey, folder: Store) -> Survey:
    """Return the survey with the regions of its automatic bases chosen. `folder` keeps the sums between runs."""
    if not (automatic := [sector for sector in survey.recipe.sectors if sector.zones is not None]):
        Checkpoints(folder).keep_only([])
        return survey
    reader = FootprintReader.of(replace(survey, recipe=replace(survey.recipe, sectors=automatic), baselines=None))
    sums = _signals(_key(survey, reader), _batches(survey), reader, folder)
    # An inventory of zeros, as a sector of fluxes may have, leaves the footprints to decide.
    chosen = {
        sector.name: sector.divided(signal if signal.any() else sums[-1], survey.settings.sectors[sector.name])
        for sector, signal in zip(automatic, sums[:-1], strict=True)
    }
    sectors = [chosen.get(sector.name, sector) for sector in survey.recipe.sectors]
    return replace(survey, recipe=replace(survey.recipe, sectors=sectors))


@shared(lambda key, batches, *_: (key, *(batch.name for batch in batches)))
def _signals(key: str, batches: Sequence[Batch], reader: FootprintReader, folder: Store) -> Floats:
    """Return what `_summed` gives, for all the batches."""
    kept, sectors = Checkpoints.start(folder, key), reader.recipe.sectors
    new = [batch for batch in batches if not read_checkpoints(folder / key / batch.name)]
    expect_rows(STAGE, sum(len(batch.is_observed) for batch in new))
    with Scratch() as scratch:
        scratch.map(STAGE, _keep, new, reader, kept)
    sums = np.zeros((len(sectors) + 1, sectors[0].grid.size))
    for batch in batches:
        sums += kept.get(batch.name, partial(_summed, batch, reader))
    kept.keep_only(batch.name for batch in batches)
    return sums


def _key(survey: Survey, reader: FootprintReader) -> str:
    """Return what changes if the sums would, for any reason but their footprints."""
    grid, found = reader.recipe.sectors[0].grid, [reader.obs_units, repr(reader.gas), VERSION]
    for sector in reader.recipe.sectors:
        line, settings = sector.inventory.timeline, survey.settings.sectors[sector.name]
        found += [repr(stamp(path)) for path in line.paths]
        found += [repr(getattr(settings, key)) for key in InventoryFiles.model_fields]
        found.append(digest(line.starts.astype(np.int64)))
    return checksum([found, digest(grid.north), digest(grid.east)])


def _batches(survey: Survey) -> list[Batch]:
    """Return the files that have a receptor with observations, a few at a time."""
    jobs, positions = files_to_read(survey), survey.receptors.loc[survey.observed.index].groupby("file")["position"]
    used = [(jobs[number], np.isin(np.arange(jobs[number].file.count), own)) for number, own in positions]
    return [
        Batch([job for job, _ in used[run]], np.concatenate([is_observed for _, is_observed in used[run]]))
        for run in runs([job.file for job, _ in used], FILES_PER_SUM)
    ]


def _keep(batch: Batch, reader: FootprintReader, kept: Checkpoints) -> None:
    reuse_large_buffers()
    kept.get(batch.name, partial(_summed, batch, reader))


def _summed(batch: Batch, reader: FootprintReader) -> Floats:
    """Return each cell's sum of |footprint times flux| for each sector, and last that of the footprints alone."""
    sectors, done = reader.recipe.sectors, 0
    sums = np.zeros((len(sectors) + 1, size := sectors[0].grid.size))
    for layers, _ in reader.batches(batch.jobs, {}):
        is_used = batch.is_observed[done : (done := done + len(layers.is_missing))] & ~layers.is_missing
        order = np.lexsort((layers.spans.starts, layers.spans.is_residual))
        is_seen = is_used[layers.rows]
        order = order[is_seen[order]]
        values, spans = layers.values[order], layers.spans[order]
        fluxes = (fluxes_met(sector.inventory, values, spans)[0] for sector in sectors)
        for own, flux in zip(sums, [*fluxes, 1.0], strict=True):
            signal: Floats = abs(values.data * flux)
            own += np.bincount(values.indices, signal, size)
    return sums
