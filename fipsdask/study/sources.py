"""The ways in which a study gives its problem. Each is first an outline, and then a problem."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fipsdask.errors import within
from fipsdask.problem import open_problem
from fipsdask.readers.paths import stamps_below
from fipsdask.runtime.places import Store
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints
from fipsdask.study.assembled import imi, matrices, regression
from fipsdask.study.assembled.copying import bytes_to_copy, store_assembled
from fipsdask.study.built import Built, Outline
from fipsdask.study.footprints import assembly
from fipsdask.study.footprints.survey import Survey, survey
from fipsdask.study.objects import digest_of_problem
from fipsdask.study.reading import Reading
from fipsdask.study.settings.output import OWN
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.values import InMemory

# Keys that are known to leave an assembled H as it is. After a change to any other, H is copied again.
BESIDE_FORWARD = {
    *("prior", "prior_std", "obs_std", "noise_std", "offset", "prior_error", "obs_error", "boundary_error", "oh_error"),
    *("prior_std_factor", "obs_std_factor", "noise_std_factor", "prior_error_factor", "obs_error_factor"),
    *("retrieval_correlation", "transport_error", "buffer_error", "variable", "units", "stamp", "positive"),
    *("lower", "upper", "student_df"),
}


@dataclass(frozen=True)
class Source:
    outline: Outline
    read: Callable[[Store], Built]  # gives the problem, and may put its H in a scratch folder
    keep: Callable[[Store], Built] | None = None  # gives it with its H in parts of a store, unless it comes from one
    unread: Callable[[Store], Reading] = lambda _: Reading()  # what that store lacks so far
    survey: Survey | None = None  # if it comes from footprints

    @property
    def store(self) -> Callable[[Store], Built] | None:
        """What gives the problem as `keep` does, and also makes it the store's own."""
        return self.keep and partial(_stored, self.keep)


def open_source(settings: Settings) -> Source:
    if settings.footprints:
        found = survey(settings)
        read, keep = (partial(assembly.assemble, found, is_shared=is_shared) for is_shared in (False, True))
        return Source(assembly.outline(found), read, keep, partial(Reading.of_footprints, found), found)
    if (given := settings.problem) is not None:
        problem = given.data if isinstance(given, InMemory) else open_problem(given)
        missing = len(problem.left_out)
        built = Built(problem, {("observations", "the value is NaN"): missing} if missing else {})
        return _assembled(built, partial(digest_of_problem, problem) if isinstance(given, InMemory) else None)
    workdir = settings.workdir or settings.output
    with within(settings.source):
        if settings.imi is not None:
            own = settings.output and settings.output / OWN  # which a run has made by now, and a plan does not make
            is_ours = own and (os.access(own, os.W_OK) if isinstance(own, Path) else own.exists())
            checkpoints = Checkpoints.start(own / "memo", "scans") if own and is_ours else NO_CHECKPOINTS
            built = imi.build(settings, workdir, checkpoints)
        elif settings.matrices is not None:
            built = matrices.build(settings.matrices, workdir)
        else:
            assert settings.regression is not None
            built = regression.build(settings.regression)
    section = getattr(settings, settings.source)
    keys = repr([(key, value) for key, value in section if key not in BESIDE_FORWARD])
    stamps = stamps_below(section.inputs)
    return _assembled(built, lambda: [stamps, keys])


def _assembled(built: Built, about: Callable[[], object] | None) -> Source:
    """`about` gives what changes if H does. Without it, the problem is in a store already."""
    if about is None:
        return Source(Outline.of(built), lambda _: built)
    return Source(
        Outline.of(built),
        lambda _: built,
        lambda store: store_assembled(built, about(), store),
        lambda store: Reading.of_matrix(bytes_to_copy(built.problem, about, store)),
    )


def _stored(keep: Callable[[Store], Built], store: Store) -> Built:
    built = keep(store)
    built.problem.to_zarr(store, overwrite=True)
    return built
