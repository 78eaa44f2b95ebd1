"""The ways in which a run file gives its problem. Each is first a draft, and then a problem in a store."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fipsdask.api import open_problem
from fipsdask.readers.paths import stamps_below
from fipsdask.store.memo import FORGETFUL, Memo
from fipsdask.study.assembled import imi, matrices, regression
from fipsdask.study.assembled.copying import store_assembled
from fipsdask.study.built import Built
from fipsdask.study.footprints import assembly
from fipsdask.study.footprints.ingest import ingest
from fipsdask.study.footprints.survey import Survey, survey
from fipsdask.study.settings.output import OWN
from fipsdask.study.settings.schema import RunFile
from fipsdask.study.settings.text import within

# Keys that are known to leave an assembled H as it is. After a change to any other, H is copied again.
BESIDE_FORWARD = {
    *("prior", "prior_std", "obs_std", "noise_std", "offset", "prior_error", "obs_error", "boundary_error", "oh_error"),
    *("prior_std_factor", "obs_std_factor", "noise_std_factor", "prior_error_factor", "obs_error_factor"),
    *("retrieval_correlation", "transport_error", "buffer_error", "variable", "units", "stamp"),
}


@dataclass(frozen=True)
class Source:
    draft: Built  # enough to check and plan a run
    store: Callable[[Path], Built] | None  # writes the problem in a store, unless it comes from one


def open_source(settings: RunFile) -> Source:
    if settings.problem is not None:
        problem = open_problem(settings.problem)
        missing = len(problem.left_out)
        return Source(Built(problem, {("observations", "the value is NaN"): missing} if missing else {}), None)
    if settings.footprints:
        found = survey(settings)
        return Source(assembly.draft(found), partial(_store_footprints, found))
    workdir = settings.workdir or settings.output
    with within(settings.source):
        if settings.imi is not None:
            own = settings.output / OWN  # which a run has made by now, and a plan does not make
            memo = Memo.start(own / "memo", "orbits") if os.access(own, os.W_OK) else FORGETFUL
            built = imi.build(settings, workdir, memo)
        elif settings.matrices is not None:
            built = matrices.build(settings.matrices, workdir)
        else:
            assert settings.regression is not None
            built = regression.build(settings.regression)
    section = getattr(settings, settings.source)
    keys = repr([(key, value) for key, value in section if key not in BESIDE_FORWARD])
    return Source(built, partial(store_assembled, built, [stamps_below(section.inputs), keys]))


def _store_footprints(found: Survey, store: Path) -> Built:
    built = assembly.assemble(found, ingest(found, store), store)
    built.problem.to_zarr(store, overwrite=True)
    return built
