"""Put a problem together from a survey and the facts of its footprints."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError, within
from fipsdask.linalg.arrays import Sparse, offsets
from fipsdask.linalg.covariances import varying
from fipsdask.model.covariances.blockwise import as_model
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.runtime.places import Store
from fipsdask.study import sizes
from fipsdask.study.built import Built, Outline
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints import covariances
from fipsdask.study.footprints.averaging import mean_forward
from fipsdask.study.footprints.backgrounds import Elements, backgrounds, each_time
from fipsdask.study.footprints.candidates import Unobserved
from fipsdask.study.footprints.ingest import Ingested, ingest, sampled
from fipsdask.study.footprints.signals import with_regions
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.footprints.usable import explain_emptiness, notes_on, usable
from fipsdask.study.observations.filters import LeftOut
from fipsdask.study.observations.means import by_window
from fipsdask.study.settings.output import OWN
from fipsdask.study.validation import HeldOut

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GasRows:
    """The receptors that one gas uses, fitted or held out, and its background's blocks of the state."""

    survey: Survey
    rows: pd.DataFrame
    left_out: LeftOut
    blocks: Mapping[str, Elements]
    why_empty: str | None

    @classmethod
    def of(cls, survey: Survey, facts: pd.DataFrame | None = None) -> GasRows:
        rows, left_out = usable(survey, facts)
        why_empty = explain_emptiness(survey, rows, left_out)
        return cls(survey, rows, left_out, dict(backgrounds(survey, rows)), why_empty)

    def entries(self, state: Space) -> Sparse:
        """Return the background's part of these rows of H."""
        parts = [
            self.blocks[name].entries if name in self.blocks else sparse.csr_array((len(self.rows), len(labels)))
            for name, labels in state.blocks.items()
        ]
        return sparse.hstack(parts, format="csr")


@dataclass(frozen=True)
class Means:
    """The observations of all gases that are fitted, or else those that are held out."""

    picked: np.ndarray  # which of the gases' rows they are made from
    weights: Sparse  # mean x picked row
    rows: pd.DataFrame
    space: Space
    errors: CovarianceModel

    @classmethod
    def of(cls, gases: Sequence[GasRows], is_held: bool) -> Means:
        every = pd.concat([gas.rows for gas in gases], ignore_index=True)
        rows, weights = by_window(every[picked := (every["is_held"] == is_held).to_numpy()])
        rests = gases[0].survey.recipe.rests
        rows[rests] = weights @ every.loc[picked, rests].to_numpy(float)
        levels = ["site", "time", *(["lat", "lon"] if rows.duplicated(["species", "site", "time"]).any() else [])]
        labels, errors = {}, {}
        for settings in (gas.survey.settings for gas in gases):
            own = rows[rows["species"] == (name := str(settings.species))]
            if len(own) or (not len(rows) and not settings.is_further):
                labels[name] = pd.MultiIndex.from_frame(own[levels])
                with within(settings.section("errors")):
                    errors[name] = covariances.of_observations(settings, own)
        model = as_model(errors, "obs_cov") if len(errors) > 1 else errors.popitem()[1]
        return cls(picked, weights, rows, Space(labels), model)

    def vector(self, column: str) -> Vector:
        return Vector(self.rows[column].to_numpy(), self.space)


def outline(survey: Survey) -> Outline:
    """Return the labels and the sizes to expect, if every footprint turns out like the few that are sampled."""
    reach, row_entries = sampled(survey)
    gases = [GasRows.of(own) for own in survey.of_each_gas()]
    times = np.concatenate([gas.rows["time"].to_numpy("M8[s]") for gas in gases])
    blocks, emissions = _state(survey, gases, np.append(times, times - reach))
    fitted, held = Means.of(gases, is_held=False), Means.of(gases, is_held=True)
    prior_cov = as_model({name: block.spread for name, block in blocks.items()}, "prior_cov")
    obs_cov = fitted.errors.build(fitted.space)
    _check_unknowns(obs_cov, held.errors.build(held.space))
    return Outline.expected(emissions, prior_cov.build(emissions.prior.space), obs_cov, row_entries)


def assemble(survey: Survey, store: Store, is_shared: bool) -> Built:
    """Read the footprints into a store, and return the problem. Posteriors may refer to a store that `is_shared`."""
    survey = with_regions(survey, store.parent / OWN / "signals")
    each = ingest(surveys := survey.of_each_gas(), store)
    firsts = offsets([sum(block["rows"] for block in own.blocks) for own in each])
    gases = [
        GasRows.of(own, read.facts.assign(row=read.facts["row"] + first))
        for own, read, first in zip(surveys, each, firsts, strict=False)
    ]
    seen = np.vstack([gas.rows[["earliest", "latest"]].dropna().to_numpy(np.int64) for gas in gases])
    blocks, emissions = _state(survey, gases, seen.ravel().astype("M8[s]"))
    state, ingested = emissions.prior.space, Ingested.joined(each)
    stored = np.concatenate([gas.rows["row"].to_numpy(np.int64) for gas in gases])
    added = sparse.vstack([gas.entries(state) for gas in gases], format="csr")

    def forward(means: Means) -> Operator:
        rows = np.flatnonzero(means.picked)
        matrix = mean_forward(ingested, stored[rows], means.weights, emissions, added[rows], is_shared)
        return Operator(matrix, means.space, state)

    fitted, held, held_out = Means.of(gases, is_held=False), Means.of(gases, is_held=True), None
    if len(held.rows):
        errors = held.errors.build(held.space)
        held_out = HeldOut(held.vector("value"), errors, forward(held), held.vector("offset"), held.rows)
    units = {str(own.settings.species): own.settings.obs_units for own in surveys}
    problem = Problem(
        emissions.prior,
        {name: block.spread for name, block in blocks.items()},
        fitted.vector("value"),
        fitted.errors,
        forward(fitted),
        fitted.rows["offset"].to_numpy(),
        obs_units={name: units[name] for name in fitted.space.blocks},
    )
    notes = [*_notes(gases, fitted), *emissions.notes(), *(note for block in blocks.values() for note in block.notes)]
    return Built(
        problem,
        _left_out(gases),
        survey.settings.obs_units,
        list(dict.fromkeys(notes)),
        emissions,
        rows=fitted.rows,
        held_out=held_out,
        parts=ingested.parts,
        unobserved=Unobserved(survey, each[0], emissions, is_shared),
    )


def _state(survey: Survey, gases: Sequence[GasRows], seen: np.ndarray) -> tuple[dict[str, Elements], Emissions]:
    """Return the state's blocks, in the steps of the period and of the times that footprints have `seen`."""
    recipe = survey.recipe
    sizes.check_state(recipe, seen)
    steps, reported = recipe.steps.at(seen), recipe.steps.over(survey.period)
    numbers = range(steps.min(initial=reported.start), steps.max(initial=reported[-1]) + 1)
    blocks = dict(_sectors(survey, numbers)) | {name: own for gas in gases for name, own in gas.blocks.items()}
    if not blocks:
        raise InputError("There is nothing to solve for: every sector is fixed, and the background has no elements.")
    space = Space({name: block.labels for name, block in blocks.items()})
    prior = Vector(np.concatenate([block.prior for block in blocks.values()]), space)
    emissions = Emissions(recipe, numbers, prior, survey.settings.gas)
    for sector in recipe.sectors:
        if sector.count:  # whose stds can depend on its totals
            with within(f"sectors.{sector.name}"):
                spread, notes = covariances.of_sector(survey.settings, sector, emissions)
            blocks[sector.name] = replace(blocks[sector.name], spread=spread, notes=notes)
    return blocks, emissions


def _sectors(survey: Survey, numbers: range) -> Iterator[tuple[str, Elements]]:
    steps, period = survey.recipe.steps, survey.period
    times = pd.DatetimeIndex(steps.starts(np.array(numbers), period), name="time")
    for sector in survey.recipe.sectors:
        if sector.count:
            prior = np.concatenate([sector.prior(steps.period(number, period)) for number in numbers])
            yield sector.name, Elements(each_time(times, sector.labels), prior)


def _check_unknowns(fitted: Covariance, held: Covariance) -> None:
    """Refuse now what could only fail after the solve."""
    for own in set(varying.keys_of(held.matrix)) - set(varying.keys_of(fitted.matrix)):
        if own.unknown.is_flat:
            raise InputError(
                f"No fitted observation bears on {own}, and its prior is flat, so the held-out ones have no error. "
                "Give the unknown a proper prior, or remove its 'by'."
            )


def _notes(gases: Sequence[GasRows], fitted: Means) -> Iterator[str]:
    for gas in gases:
        if gas.why_empty is not None:
            logger.warning("%s", gas.survey.settings.worded(gas.why_empty))
            yield gas.why_empty
        else:
            means = int((fitted.rows["species"] == gas.survey.settings.species).sum())
            yield from notes_on(gas.survey, gas.rows[~gas.rows["is_held"]], means, gas.left_out)


def _left_out(gases: Sequence[GasRows]) -> LeftOut:
    found = Counter[tuple[str, str]]()
    for gas in gases:
        settings = gas.survey.settings
        for (what, reason), count in gas.left_out.items():
            found[f"{what} for {settings.species}" if settings.is_further else what, reason] += count
    return +found
