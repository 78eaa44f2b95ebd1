"""Arrays in npz files, read a few rows at a time."""

import pickle
import shutil
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from fipsdask.errors import FipsdaskError, InputError
from fipsdask.linalg.arrays import Ints, Positions
from fipsdask.linalg.blocks import Block
from fipsdask.model.names import suggestion
from fipsdask.model.operators.matrices import BLOCK_BYTES, Array, Chunked, Matrix, MatrixSize, ReadCache
from fipsdask.model.operators.watching import WatchedFile
from fipsdask.readers.paths import as_path
from fipsdask.runtime.cache import writing_file
from fipsdask.runtime.places import Location
from fipsdask.runtime.scratch import Scratch

type Workdir = Location | None

LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's header, which ends in the lengths of two fields that follow
DAMAGE = (OSError, ValueError, EOFError, RuntimeError, BadZipFile, zlib.error, pickle.UnpicklingError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Give the file's name to whatever goes wrong in reading it."""
    try:
        yield
    except FipsdaskError:
        raise
    except DAMAGE as error:
        raise InputError(f"Cannot read {path}: {error}\nCheck the path, or write the file again.") from None


def names(path: Path) -> list[str]:
    with reading(path), ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def require_name(path: Path, name: str, known: list[str]) -> None:
    if name not in known:
        raise InputError(f"{path} has no variable {name!r}. {suggestion(name, known)}")


def load(path: Path, name: str) -> np.ndarray:
    """Return a whole member, which must be small."""
    require_name(path, name, names(path))
    with reading(path), np.load(path) as archive:
        return np.asarray(archive[name])


@dataclass(frozen=True)
class Member:
    """Where an array's bytes lie. Its file is open only while some of them are copied."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    scratch: Scratch | None  # keeps a decompressed copy for as long as it is needed
    file: WatchedFile

    @classmethod
    def find(cls, path: Path, name: str, workdir: Workdir = None) -> Member:
        """Locate a member. A compressed one cannot be entered midway, so it is streamed once to a scratch file."""
        require_name(path, name, names(path))
        with reading(path), ZipFile(path) as archive:
            info, scratch = archive.getinfo(f"{name}.npy"), None
            with archive.open(info) as stream:
                is_short = npy.read_magic(stream) == (1, 0)
                shape, is_fortran, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
                    stream
                )
                if dtype.kind not in "biuf":
                    raise InputError(f"{name!r} in {path} must hold real numbers, not {dtype}.")
                if info.compress_type != ZIP_STORED:
                    scratch = Scratch(workdir)
                    with writing_file(scratch.folder / "member") as file_to_write, file_to_write.open("wb") as copy:
                        shutil.copyfileobj(stream, copy, 2**20)
                    copied = as_path(scratch.folder / "member")
                    return cls(copied, 0, shape, is_fortran, dtype, scratch, WatchedFile.of(copied))
                start = info.header_offset + LOCAL_HEADER.size + stream.tell()
            with path.open("rb") as file:
                file.seek(info.header_offset)
                start += sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size)))
        return cls(path.absolute(), start, shape, is_fortran, dtype, None, WatchedFile.of(path.absolute()))

    def __getitem__(self, rows: Positions) -> np.ndarray:
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)[rows]
        self.file.check()
        with reading(self.path):
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F" if self.is_fortran else "C")
            picked, native = mapped[rows], self.dtype.newbyteorder("=")
            return np.array(picked, native, order="C")


@dataclass(frozen=True, eq=False)
class Dense(Matrix):
    """A member of two dimensions."""

    member: Member

    @property
    def shape(self) -> tuple[int, int]:
        return self.member.shape[0], self.member.shape[1]

    @property
    def weight(self) -> MatrixSize:
        entries = self.shape[0] * self.shape[1]
        return MatrixSize(entries, 8 * entries)

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        return Block.of(self.member[rows])


@dataclass(frozen=True, eq=False)
class Csr(Chunked):
    data: Member
    indices: Member
    starts: Ints
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.width

    @property
    def bands(self) -> Ints:
        cuts = np.searchsorted(self.starts, np.arange(0, self.starts[-1], BLOCK_BYTES // 12))
        return np.union1d(cuts, [0, self.shape[0]])

    @property
    def weight(self) -> MatrixSize:
        entries = int(self.starts[-1])
        return MatrixSize(entries, 12 * entries, 12 * int(np.diff(self.starts[self.bands]).max(initial=0)))

    def load_band(self, band: int) -> Block:
        first, last = self.bands[band : band + 2]
        starts = self.starts[first : last + 1]
        own = slice(starts[0], starts[-1])
        parts = self.data[own], self.indices[own], starts - starts[0]
        with reading(self.indices.path):
            values = sparse.csr_array(parts, (last - first, self.width))
            values.check_format()  # SciPy's kernels trust the indices
        return Block.of(values)


def dense(path: Path, name: str, workdir: Workdir = None) -> Dense:
    member = Member.find(path, name, workdir)
    if len(member.shape) != 2:
        raise InputError(f"{name!r} in {path} has shape {member.shape}. Save it as observations by state elements.")
    return Dense(member)


def is_sparse(path: Path) -> bool:
    """Whether scipy.sparse.save_npz wrote the file."""
    return {"format", "shape", "data"} <= set(names(path))


def saved_sparse(path: Path, workdir: Workdir = None) -> Matrix:
    """Return what scipy.sparse.save_npz wrote. Only CSR keeps a row together, so other formats are loaded."""
    if load(path, "format").astype(str) != "csr":
        with reading(path):
            return Array.of(Block.of(sparse.load_npz(path)))
    data, indices = (Member.find(path, name, workdir) for name in ("data", "indices"))
    return Csr(data, indices, load(path, "indptr"), int(load(path, "shape")[1]))
