"""One solve's products with a matrix-free H: run as tasks, counted, and replaced by H once it is formed."""

import logging
import os
import socket
from collections import Counter
from functools import cached_property
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np

from fipsdask.errors import PlanError
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, Positions, ValueOrRef, cut, unit_panel
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.free import MatrixFree
from fipsdask.model.operators.matrices import Array, BlockMatrix, Matrix, ReadCache, zeros
from fipsdask.runtime.places import free_bytes
from fipsdask.runtime.resources import Resources, current_client, in_bytes
from fipsdask.runtime.scratch import Scratch

logger = logging.getLogger(__name__)

PANEL_ENTRIES, WIDEST_PANEL = 2**23, 128  # of the products of one task

_spent: Counter[str] = Counter()  # in this process, by the token of each solve
_counting = Lock()


class Products(MatrixFree):
    """A matrix-free H. Where `may_form`, it is formed once its products have cost as much as that would."""

    def __init__(self, model: Matrix, scratch: Scratch, may_form: bool) -> None:
        self.model, self.scratch, self.may_form, self.precision = model, scratch, may_form, EPSILON
        self.formed: Matrix | None = None
        if isinstance(model, Products):  # the problem of a posterior is solved again, as a calibration does
            self.model, self.formed = model.model, model.formed
            self.scratch = scratch if model.formed is None else model.scratch
        self._token, self._is_copy, self._elsewhere = uuid4().hex, False, dict[tuple[str, int], int]()

    @property
    def shape(self) -> tuple[int, int]:
        return self.model.shape

    @property
    def runs_in_tasks(self) -> bool:
        return not self._is_copy and current_client() is not None

    @property
    def count(self) -> int:
        """The products so far, with those that lazy tasks have made on the current client's workers."""
        if (client := current_client()) is not None:
            self._elsewhere |= dict(client.run(_spent_here, self._token, on_error="ignore").values())
        process, count = _spent_here(self._token)
        return sum((self._elsewhere | {process: count}).values())

    def times(self, panel: Floats) -> Floats:
        return self._product(panel, is_transposed=False)

    def transposed_times(self, panel: Floats) -> Floats:
        return self._product(panel, is_transposed=True)

    def columns(self, which: Ints) -> Floats:
        return self.times(unit_panel(self.shape[1], which))

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        return super().read(rows, memo) if self.formed is None else self.formed.read(rows, memo)

    def expect(self, products: float) -> bool:
        """Form H if that takes no more than so many products, and return whether it is formed."""
        if self.may_form and not self._is_copy and products >= min(self.shape):
            self.form()
        return self.formed is not None

    def form(self) -> None:
        """Write H to the scratch folder: its rows from the adjoint, or its columns if those are fewer."""
        if self.formed is not None:
            return
        (m, n), count = self.shape, min(self.shape)
        if self.weight.nbytes > (free := free_bytes(self.scratch.folder)):
            raise PlanError(
                f"This needs the rows of H, which take {count:,} products and {in_bytes(self.weight.nbytes)} to form. "
                f"Solve with a workdir that has room: {self.scratch.folder} has {in_bytes(free)}."
            )
        logger.info("Forming H from %s products with the model%s.", f"{count:,}", "'s adjoint" * (m < n))
        parts = self.scratch.map("form H", _formed, self._shares(count), self._shared, m < n, self.scratch)
        self._note(count)
        self.formed = BlockMatrix([[part] for part in parts] if m < n else [parts]) if count else zeros(m, n)
        vars(self).pop("_shared", None)

    def _product(self, panel: Floats, is_transposed: bool) -> Floats:
        if not self.expect(_spent[self._token]):
            self._note(panel.shape[1])
        if not self.runs_in_tasks or not panel.size:
            return _times(panel, self.formed or self.model, is_transposed)
        parts = [panel[:, some] for some in self._shares(panel.shape[1])]
        stage = "run adjoint" if is_transposed else "run model"
        return np.hstack(self.scratch.map(stage, _times, parts, self._shared, is_transposed))

    def _shares(self, count: int) -> list[slice]:
        widest = min(PANEL_ENTRIES // max(self.shape), WIDEST_PANEL)
        return cut(count, min(widest, -(-count // Resources.current().slots)))

    @cached_property
    def _shared(self) -> ValueOrRef[Matrix]:
        return self.scratch.share(self.formed or self.model)

    def _note(self, count: int) -> None:
        with _counting:
            _spent[self._token] += count

    def __getstate__(self) -> dict[str, Any]:
        """A task's copy makes its products itself."""
        state = vars(self) | {"_is_copy": True, "model": self.formed or self.model}
        state.pop("_shared", None)
        return state


def _spent_here(token: str) -> tuple[tuple[str, int], int]:
    return (socket.gethostname(), os.getpid()), _spent[token]


def _times(panel: Floats, matrix: Matrix, is_transposed: bool) -> Floats:
    return matrix.transposed_times(panel) if is_transposed else matrix.times(panel)


def _formed(which: slice, model: Matrix, by_rows: bool, scratch: Scratch) -> Array:
    values = _times(unit_panel(model.shape[0 if by_rows else 1], which), model, by_rows)
    return Array.of(Block.of(np.ascontiguousarray(values.T if by_rows else values)).compact(), scratch.put)
