"""Roots of kernels on grids: white noise on the nodes of an embedding, convolved with the root of its spectrum."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Buffers, Floats, ValueOrRef, cut, fetch
from fipsdask.linalg.covariances.circulant import AlongRows, Decay, Embedding, Spectrum, wrapped
from fipsdask.linalg.covariances.lattice import Axis, Lattice
from fipsdask.linalg.covariances.nodes import WAVE_ENTRIES, Nodes
from fipsdask.linalg.covariances.roots import BaseRoot, KroneckerRoot, Root, premultiply, roundoff, selection

type Keep = Callable[[Any], ValueOrRef[Any]]
"""Returns a value in the form in which it waits for later tasks."""


def embedded_root(embedding: Embedding, decay: Decay, keep: Keep) -> Root:
    """Return the root on the points of the embedding's lattice, or raise NotPositiveError if it has none."""
    spectrum, lattice = embedding.spectrum(decay), embedding.lattice
    rounding = roundoff(embedding.rows * float(spectrum.max()))
    embedding.take_root(spectrum)
    if not len(strays := lattice.strays):
        return _GridRoot(embedding, keep(embedding.packed(spectrum)), np.zeros((embedding.size, 0)), np.eye(0))
    # The strays continue the factorization: what the nodes explain of them, and a root of the rest.
    north, places = lattice.north[lattice.row[strays]], lattice.east.places[strays]
    lags = wrapped(np.arange(embedding.period)[:, None] - places, embedding.period)
    explained: Floats = np.empty((embedding.rows, embedding.period, len(strays)))
    for row, own in zip(explained, lattice.north, strict=True):
        row[:] = decay(lattice.distances(own, north, lags))
    _solve_in_place(spectrum, explained)
    explained = explained.reshape(embedding.size, len(strays))
    among = decay(lattice.distances(north[:, None], north, places[:, None] - places))
    values, vectors = np.linalg.eigh(among - explained.T @ explained)
    if values[0] < -rounding:
        raise NotPositiveError(int(strays[0]))
    rest = (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T
    return _GridRoot(embedding, keep(embedding.packed(spectrum)), keep(explained), rest)


def interpolated_root(lattice: Lattice, meridians: int, decay: Decay, keep: Keep) -> Root:
    """Return the root on an odd count of meridians around the globe, interpolated to the lattice's longitudes.

    The globe is always positive. The interpolation is by waves, so it is exact if the meridians resolve all of them.
    """
    rows = len(lattice.north)
    row, column = np.indices((rows, meridians)).reshape(2, -1)
    around = Axis(0.0, 360 / meridians, column.astype(np.float64), np.ones(len(row), bool), meridians)
    globe = embedded_root(AlongRows(Lattice(lattice.north, row, around, lattice.metric), rows, meridians), decay, keep)
    longitudes, which = np.unique(lattice.east.values, return_inverse=True)
    phases = np.outer(np.radians(longitudes), np.arange(meridians // 2 + 1))
    weights = np.fft.irfft(np.exp(-1j * phases), meridians)
    interpolation = KroneckerRoot([sparse.eye_array(rows, format="csr"), weights])
    return premultiply(selection(lattice.row * len(longitudes) + which, interpolation.shape[0]), interpolation @ globe)


def _solve_in_place(blocks: Floats, fields: Floats) -> None:
    """Undo the convolution with some blocks, for fields that cover their whole embedding."""
    waves = np.fft.rfft(fields, axis=1)
    for k, block in enumerate(blocks):
        waves[:, k] = np.linalg.solve(block, waves[:, k])
    np.fft.irfft(waves, fields.shape[1], axis=1, out=fields)


class _GridRoot(BaseRoot):
    """Its columns are the nodes of an embedding, and then the strays."""

    def __init__(
        self, embedding: Embedding, spectrum: ValueOrRef[Spectrum], explained: ValueOrRef[Floats], rest: Floats
    ) -> None:
        super().__init__(len(embedding.lattice.row), embedding.size + len(rest))
        self.embedding, self.spectrum, self.explained, self.rest = embedding, spectrum, explained, rest
        self.nodes, self.strays = Nodes.of(embedding.lattice), embedding.lattice.strays

    def _matmat(self, panel: Floats) -> Floats:
        embedding, spectrum, buffer = self.embedding, fetch(self.spectrum), Buffers()
        out, on_nodes = np.empty((self.shape[0], panel.shape[1])), panel[: embedding.size]
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            fields = on_nodes[:, some].reshape(embedding.rows, embedding.period, -1)
            self.nodes.convolve_onto(out[:, some], embedding, spectrum, fields, buffer)
        out[self.strays] = fetch(self.explained).T @ on_nodes + self.rest @ panel[embedding.size :]
        return out

    def _rmatmat(self, panel: Floats) -> Floats:
        embedding, spectrum, buffer = self.embedding, fetch(self.spectrum), Buffers()
        out = np.empty((self.shape[1], panel.shape[1]))
        on_nodes = out[: embedding.size]
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            result = on_nodes[:, some].reshape(embedding.rows, embedding.period, -1, copy=False)
            embedding.convolve(spectrum, self.nodes.fields(panel[:, some]), result, buffer, True)
        if len(self.strays):
            on_nodes += fetch(self.explained) @ panel[self.strays]
            out[embedding.size :] = self.rest.T @ panel[self.strays]
        return out
