"""Draws from the prior: first the Unknowns, and then the state given them."""

from collections.abc import Iterator, Sequence
from functools import partial

from fipsdask.draws.chunks import CHUNK_ENTRIES, Sample, default_chunk
from fipsdask.draws.deviates import deviates, require_semidefinite
from fipsdask.draws.draws import Draws, generate
from fipsdask.draws.transforms import Cut, Logs
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.inputs import Inputs
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import FolderPath, Scratch, check_visible


def prior_draws(inputs: Inputs, count: int, seed: int | None, chunk: int | None, workdir: FolderPath | None) -> Draws:
    prior, parameters = inputs.prior_cov.matrix, inputs.parameters
    if improper := [f"{'block' if name in inputs.prior.space else 'the Unknown'} {name!r}" for name in inputs.improper]:
        raise InputError(
            f"The prior of {' and of '.join(improper)} is Flat(), which is improper, so it cannot be drawn from. "
            "Give a proper prior, or draw from the posterior."
        )
    require_semidefinite(prior, "The prior covariance (prior_cov)")
    if chunk is None:
        panel = CHUNK_ENTRIES // max(prior.panel_height, prior.root_width)
        chunk = default_chunk(count, panel, Resources.current().slots)
    scratch = Scratch(workdir)
    check_visible(scratch.folder)
    chains = inputs.prior_cov.chains
    gaussian, maps = deviates(prior, parameters, "prior state", scratch), list(_maps(inputs))

    def source(seed: int, count: int) -> tuple[Sample, Floats]:
        seeds = enumerate(chains, seed * len(chains))
        drawn = [(piece, scratch.put(chains[piece].draws(own, count))) for own, piece in seeds]
        sample = partial(_about, inputs.prior.values, gaussian, maps, drawn)
        return sample, parameters.prior_draws(RandomStreams(seed, slice(0, count)))

    return generate(source, inputs, count, seed, chunk, scratch)


def _maps(inputs: Inputs) -> Iterator[Logs | Cut]:
    covariance, mean = inputs.prior_cov, inputs.prior.values
    if len(own := covariance.lognormal):
        yield Logs(own, mean[own], composites.submatrix(covariance.matrix, own), inputs.parameters)
    if len(own := covariance.bounded):
        matrix = composites.submatrix(covariance.matrix, own)
        yield Cut(own, mean[own], matrix, inputs.parameters, covariance.bounds[:, own])


def _about(
    mean: Floats,
    sample: Sample,
    maps: Sequence[Logs | Cut],
    drawn: Sequence[tuple[slice, ValueOrRef[Floats]]],
    noise: RandomStreams,
) -> Floats:
    """Bounded blocks that are correlated are `drawn` already, by chains."""
    deviations = sample(noise)
    states = mean[:, None] + deviations
    for own in maps:
        states[own.rows] = own.states(deviations[own.rows], noise)
    for rows, values in drawn:
        states[rows] = fetch(values)[noise.draws].T
    return states
