"""The inputs of an inversion in a store."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fipsdask.errors import BusyError, InputError
from fipsdask.linalg.arrays import Ints, as_run
from fipsdask.model.inputs import Inputs
from fipsdask.model.joining import join
from fipsdask.model.labels import counted
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.store import covariances, forward, labels
from fipsdask.store.arrays import Entry
from fipsdask.store.commits import writing
from fipsdask.store.manifest import Location, Reader, Writer, reading

APPEND_TRIES = 20  # each that fails is another writer's success


def save_problem(inputs: Inputs, location: Location, overwrite: bool) -> None:
    forward.check_storable(inputs)
    with writing(location, "problem", overwrite) as writer:
        writer.content.update(write_inputs(writer, inputs, may_refer=False))


def load_problem(location: Location) -> dict[str, Any]:
    return reading(location, "problem", lambda reader: read_inputs(reader, reader.content))


def append_batch(location: Location, batch: Callable[[Inputs], Inputs]) -> None:
    """Add the observations that `batch` gives for the stored inputs, and take its prior. Only new H is written."""
    for _ in range(APPEND_TRIES - 1):
        with suppress(BusyError):
            return _append(location, batch)
    return _append(location, batch)


def _append(location: Location, batch: Callable[[Inputs], Inputs]) -> None:
    Reader.open(location, "problem")
    with writing(location, "problem", overwrite=True) as writer:
        reader = Reader.open(location, "problem")
        old = Inputs(**read_inputs(reader, reader.content))
        writer.reuse([reader.content["prior"], reader.content["batches"][0]["covariance"]])
        forward.check_storable(new := batch(old))
        obs, order, obs_cov, offset = join(old, new)
        stored, old_rows = forward.source_of(old)
        assert stored is not None
        if new.prior is not old.prior:
            stored = stored.widened(_places(old.prior.space, new.prior.space), len(new.prior))
        entry, new_rows = forward.write_forward(writer, new, may_refer=False, may_keep=False)
        rows = np.concatenate([old.given.spread(old_rows), new.given.spread(new_rows + stored.shape[0])])[order]
        matrix = Operator(arrange(stored.extended(entry["blocks"]), rows), obs.space, new.prior.space)
        joined = Inputs(new.prior, new.given.prior_cov, obs, obs_cov, matrix, offset, **old.units)
        writer.content.update(write_inputs(writer, joined, may_refer=False))


def _places(old: Space, new: Space) -> Ints:
    places = old.locate(new, "the stored prior", "the new prior")
    if len(lost := np.flatnonzero(places < 0)):
        raise InputError(
            f"The new prior lacks {counted(len(lost), 'label')} of the stored one: {old.quote(lost)}\n"
            "Give the prior of the whole state: the stored elements and the new ones."
        )
    return places


def write_inputs(writer: Writer, inputs: Inputs, may_refer: bool) -> Entry:
    given = inputs.given
    prior = {
        "space": labels.write_space(writer, "prior-labels", inputs.prior.space),
        "values": writer.array("prior", inputs.prior.values),
        "covariance": covariances.write_model(writer, "prior-covariance", given.prior_cov),
    }
    batch: Entry = {
        "space": labels.write_space(writer, "obs-labels", given.obs.space),
        "values": writer.array("obs", given.obs.values),
        "offset": None if given.offset is None else writer.array("offset", given.offset),
        "covariance": covariances.write_model(writer, "obs-covariance", given.obs_cov),
    }
    batch["forward"], used_rows = forward.write_forward(writer, inputs, may_refer)
    rows = given.spread(used_rows)
    height = sum(block["rows"] for block in batch["forward"]["blocks"])
    in_order = len(rows) == height and rows.min(initial=0) == 0 and isinstance(as_run(rows), slice)
    batch["rows"] = None if in_order else writer.array("obs-rows", rows)
    return {"prior": prior, "batches": [batch]} | ({"units": inputs.units} if any(inputs.units.values()) else {})


def read_inputs(reader: Reader, entry: Entry) -> dict[str, Any]:
    """Return the arguments of a Problem. H is not read."""
    (batch,) = entry["batches"]
    prior, obs = (
        Vector(reader.array(part["values"]), labels.read_space(reader, part["space"]))
        for part in (entry["prior"], batch)
    )
    rows, offset = (None if batch[key] is None else reader.array(batch[key]) for key in ("rows", "offset"))
    matrix = arrange(forward.read_forward(reader, batch["forward"], len(prior)), rows)
    return {
        "prior": prior,
        "prior_cov": covariances.read_model(reader, entry["prior"]["covariance"]),
        "obs": obs,
        "obs_cov": covariances.read_model(reader, batch["covariance"]),
        "forward": Operator(matrix, obs.space, prior.space),
        "offset": offset,
        **entry.get("units", {}),
    }
