"""Draws from the prior: first the Unknowns, and then the state given them."""

from functools import partial

from fipsdask.draws.chunks import CHUNK_ENTRIES, Sample, default_chunk
from fipsdask.draws.deviates import deviates, require_semidefinite
from fipsdask.draws.draws import Draws, generate
from fipsdask.draws.logs import Logs
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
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
    own = inputs.prior_cov.lognormal
    logs = Logs(own, inputs.prior.values[own], composites.submatrix(prior, own), parameters) if len(own) else None
    sample = partial(_about, inputs.prior.values, deviates(prior, parameters, "prior state", scratch), logs)
    return generate(
        lambda seed, n: (sample, parameters.prior_draws(RandomStreams(seed, slice(0, n)))),
        inputs,
        count,
        seed,
        chunk,
        scratch,
    )


def _about(mean: Floats, sample: Sample, logs: Logs | None, noise: RandomStreams) -> Floats:
    deviations = sample(noise)
    states = mean[:, None] + deviations
    if logs is not None:
        states[logs.rows] = logs.states(deviations[logs.rows], noise)
    return states
