"""In-place BLAS and LAPACK on row-major views, without holding the GIL.

SciPy's Python wrappers hold the GIL, which stalls a worker's heartbeat and serializes threads, and they copy
strided views. NumPy releases it but can neither accumulate nor solve triangles. So these call the routines
that SciPy exports for Cython. BLAS is column-major and sees each of our matrices as its transpose.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_blas, cython_lapack

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Floats

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str) -> tuple[Callable[..., None], type[ctypes.c_int] | type[ctypes.c_int64]]:
    """Return a routine and the integer type of this SciPy build."""
    exported = LowLevelCallable.from_cython(cython_lapack if name == "dpotrf" else cython_blas, name)
    address = _capsule_pointer(exported.function, exported.signature.encode())
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (exported.signature.count(",") + 1))
    return prototype(address), ctypes.c_int if ", int *" in exported.signature else ctypes.c_int64


def _call(name: str, *arguments: str | int | float | np.ndarray) -> None:
    """Call a routine. A matrix stands for its address and its leading dimension."""
    routine, integer = _routine(name)
    pointers: list[object] = []
    for argument in arguments:
        if isinstance(argument, str):
            pointers.append(argument.encode())
        elif isinstance(argument, int):
            pointers.append(ctypes.byref(integer(argument)))
        elif isinstance(argument, float):
            pointers.append(ctypes.byref(ctypes.c_double(argument)))
        elif argument.ndim == 1:
            pointers.append(argument.ctypes.data)
        else:
            lead = argument.strides[0] // 8 if len(argument) > 1 else argument.shape[1]
            pointers += [argument.ctypes.data, ctypes.byref(integer(max(lead, 1)))]
    routine(*pointers)


def _is_row_major(a: Floats) -> bool:
    rows, columns = a.shape
    return (
        a.dtype == np.float64
        and a.flags.aligned
        and (columns <= 1 or a.strides[1] == 8)
        and (rows <= 1 or a.strides[0] >= 8 * columns)
    )


def _operand(a: Floats) -> tuple[str, Floats]:
    """Return the transposition flag and the row-major array that together stand for `a`."""
    if _is_row_major(a):
        return "N", a
    return ("T", a.T) if _is_row_major(a.T) else ("N", np.array(a, np.float64, order="C"))


def _check_output(out: Floats, shape: tuple[int, ...]) -> None:
    if out.shape != shape or not out.flags.writeable or not (out.size == 0 or _is_row_major(out)):
        raise ValueError(f"The output must be a writable row-major float64 array of shape {shape}.")


def add_product(out: Floats, a: Floats, b: Floats, factor: float = 1.0, keep: float = 1.0) -> None:
    """Set out = keep * out + factor * a @ b."""
    _check_output(out, (len(a), b.shape[1]))
    if a.shape[1] != len(b):
        raise ValueError(f"Cannot multiply shapes {a.shape} and {b.shape}.")
    (flag_a, left), (flag_b, right) = _operand(a), _operand(b)
    _call("dgemm", flag_b, flag_a, b.shape[1], len(a), len(b), factor, right, left, keep, out)


def add_gram(out: Floats, a: Floats, factor: float = 1.0, keep: float = 1.0, upper: bool = False) -> None:
    """Set out = keep * out + factor * aᵀa, in the lower triangle alone, or the upper, which is a little faster."""
    _check_output(out, (a.shape[1], a.shape[1]))
    flag, operand = _operand(a)
    _call("dsyrk", "L" if upper else "U", flag, a.shape[1], len(a), factor, operand, keep, out)


def _triangular(name: str, lower: Floats, panel: Floats, transposed: bool, on_right: bool) -> None:
    size = len(lower)
    _check_output(panel, (len(panel), size) if on_right else (size, panel.shape[1]))
    side, flag = "L" if on_right else "R", "T" if transposed else "N"
    lower = lower if _is_row_major(lower) else np.array(lower, np.float64, order="C")
    _call(name, side, "U", flag, "N", panel.shape[1], len(panel), 1.0, lower, panel)


def solve_lower(lower: Floats, panel: Floats, transposed: bool = False, on_right: bool = False) -> None:
    """Set panel = L⁻¹ panel, or L⁻ᵀ panel, or the same with the inverse on the right."""
    _triangular("dtrsm", lower, panel, transposed, on_right)


def multiply_lower(lower: Floats, panel: Floats, transposed: bool = False) -> None:
    """Set panel = L panel, or Lᵀ panel."""
    _triangular("dtrmm", lower, panel, transposed, on_right=False)


def cholesky(a: Floats) -> None:
    """Replace a symmetric matrix, of which the lower triangle is read, by its Cholesky factor."""
    _check_output(a, (len(a), len(a)))
    status = np.zeros(1, _routine("dpotrf")[1])
    _call("dpotrf", "U", len(a), a, status)
    if status[0]:
        raise NotPositiveError(int(status[0]) - 1)
    for row in range(len(a)):
        a[row, row + 1 :] = 0.0


def mirror(a: Floats) -> None:
    """Copy the lower triangle onto the upper one."""
    for start in range(0, len(a), 128):
        band = slice(start, start + 128)
        a[:start, band] = a[band, :start].T
        a[band, band] = np.tril(a[band, band]) + np.tril(a[band, band], -1).T
