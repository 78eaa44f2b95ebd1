"""Covariance models as manifest entries. A store holds the recipe, not the matrix that it gives."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import scipy  # which loads its slow `stats` only when that is used
from scipy import sparse

from fipsdask.errors import InputError, StoreError
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.model import grouping
from fipsdask.model.covariances.blockwise import Lognormal, PerBlock, Subset, Unbounded
from fipsdask.model.covariances.bounded import Bounded
from fipsdask.model.covariances.correlation import (
    DECAYS,
    Constant,
    Exponential,
    Gaussian,
    Independent,
    Matern,
    is_white,
)
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel, Inferred, ScaledModel, SumModel
from fipsdask.model.covariances.kronecker import Kronecker
from fipsdask.model.covariances.student import StudentT, Tails
from fipsdask.model.covariances.terms import Joined
from fipsdask.model.unknown import Flat, Unknown
from fipsdask.model.vector import Vector
from fipsdask.store import labels
from fipsdask.store.arrays import Entry
from fipsdask.store.manifest import Reader, Writer

CSR_PARTS = ("data", "indices", "indptr")


def write_model(writer: Writer, name: str, model: CovarianceModel) -> Entry:
    def each(models: Any) -> list[Entry]:
        return [write_model(writer, f"{name}-{k}", part) for k, part in enumerate(models)]

    match model:
        case Independent():
            return {"kind": "independent", "levels": _levels(model.levels)}
        case Constant():
            return {"kind": "constant", "within": _write_keys(writer, name, model.within)}
        case Exponential() | Gaussian() | Matern():
            return {
                "kind": next(kind for kind, cls in DECAYS.items() if isinstance(model, cls)),
                "levels": _levels(model.levels),
                "scale": _write_scale(model.scale),
                "metric": model.metric,
                "within": _write_keys(writer, name, model.within),
                "across": None if model.across is ... else model.crossed,
            } | ({"nu": float(model.nu)} if isinstance(model, Matern) else {})
        case Unbounded():
            return {"kind": "flat"}
        case Lognormal():
            return {"kind": "lognormal", "parts": each([model.model])}
        case StudentT():
            return {"kind": "student", "df": float(model.df), "parts": each([model.model])}
        case Tails():
            return {"kind": "tails", "df": writer.array(f"{name}-df", model.df), "parts": each([model.model])}
        case Bounded():
            given = {"lower": model.lower, "upper": model.upper}
            bounds = {side: _write_std(writer, f"{name}-{side}", own) for side, own in given.items() if own is not None}
            return {"kind": "bounded", "bounds": bounds, "parts": each([model.model])}
        case Inferred():
            return {"kind": "inferred", "unknown": _write_unknown(model.unknown), "parts": each([model.model])}
        case Kronecker():
            # A reader that knows no `across` would take those levels for independent, so it must not know this kind.
            kind = "crossed" if model.crossed and any(map(is_white, model.parts)) else "kronecker"
            return {"kind": kind, "parts": each(model.parts)}
        case SumModel():
            return {"kind": "sum", "parts": each(model.terms)}
        case PerBlock():
            return {"kind": "blocks", "blocks": list(model.models), "parts": each(model.models.values())}
        case Joined():
            spaces = [labels.write_space(writer, f"{name}-labels-{k}", own) for k, own in enumerate(model.spaces)]
            return {"kind": "joined", "spaces": spaces, "parts": each(model.models)}
        case ScaledModel():
            return {
                "kind": "scaled",
                "std": _write_std(writer, f"{name}-std", model.std),
                "parts": each([model.model]),
            }
        case Subset():
            space, used = (
                labels.write_space(writer, f"{name}-labels", model.space),
                writer.array(name, model.used),
            )
            return {"kind": "subset", "space": space, "used": used, "parts": each([model.model])}
        case Covariance():
            entry = {"space": labels.write_space(writer, f"{name}-labels", model.space)}
            if model.model is not None:
                return entry | {"kind": "built", "parts": each([model.model])}
            return entry | {"kind": "explicit"} | _write_matrix(writer, name, model)
    raise InputError(f"A store cannot hold a covariance of the type {type(model).__name__}.")


def read_model(reader: Reader, entry: Entry) -> CovarianceModel:
    parts: list[Any] = [read_model(reader, part) for part in entry.get("parts", [])]
    match entry["kind"]:
        case "independent":
            return Independent(entry["levels"])
        case "constant":
            return Constant(_read_keys(reader, entry["within"]))
        case "flat":
            return Unbounded()
        case "lognormal":
            return Lognormal(parts[0])
        case "student":
            return StudentT(parts[0], entry["df"])
        case "tails":
            return Tails(parts[0], reader.array(entry["df"]))
        case "bounded":
            return Bounded(parts[0], **{side: _read_std(reader, own) for side, own in entry["bounds"].items()})
        case "inferred":
            return Inferred(parts[0], _read_unknown(entry["unknown"]))
        case "kronecker" | "crossed":
            return Kronecker(*parts)
        case "sum":
            return SumModel(tuple(parts))
        case "blocks":
            return PerBlock(dict(zip(entry["blocks"], parts, strict=True)))
        case "joined":
            return Joined(tuple(parts), tuple(labels.read_space(reader, own) for own in entry["spaces"]))
        case "scaled":
            return ScaledModel(parts[0], _read_std(reader, entry["std"]))
        case "subset":
            return Subset(parts[0], labels.read_space(reader, entry["space"]), reader.array(entry["used"]))
        case "built":
            return parts[0].build(labels.read_space(reader, entry["space"]))
        case "explicit":
            space = labels.read_space(reader, entry["space"])
            return Covariance(_read_matrix(reader, entry, space.size), space)
        case kind if kind not in DECAYS:
            raise StoreError(f"The store {reader.store} has a covariance of a newer kind, {kind!r}. Upgrade fipsdask.")
    options: dict[str, Any] = {key: entry[key] for key in ("levels", "scale", "metric", "nu") if key in entry}
    if isinstance(options["scale"], dict):
        options["scale"] = _read_unknown(options["scale"])
    options["across"] = ... if entry.get("across") is None else entry["across"]
    return DECAYS[entry["kind"]](within=_read_keys(reader, entry["within"]), **options)


def _write_scale(scale: Any) -> Any:
    if isinstance(scale, Unknown):
        return _write_unknown(scale)
    return float(scale) if isinstance(scale, Real) else pd.Timedelta(scale).isoformat()


def _write_unknown(unknown: Unknown) -> Entry:
    entry: Entry = {"name": unknown.name, "by": unknown.by, "prior": None}
    if unknown.recipe is not None:
        name, arguments = unknown.recipe
        if type(getattr(scipy.stats, name, None)) is not type(unknown.prior.dist):
            raise InputError(f"A store can hold only scipy.stats' own distributions as the prior of {unknown.name!r}.")
        # As text, since JSON has no infinity, which is a common bound of a truncated distribution.
        entry |= {"prior": name, "arguments": {key: repr(value) for key, value in arguments.items()}}
    return entry


def _read_unknown(entry: Entry) -> Unknown:
    if entry["prior"] is None:
        return Unknown(entry["name"], Flat(), entry["by"])
    if not isinstance(family := getattr(scipy.stats, entry["prior"], None), scipy.stats.rv_continuous):
        raise StoreError(f"The Unknown {entry['name']!r} has the prior {entry['prior']!r}, which scipy.stats lacks.")
    return Unknown(entry["name"], family(**{key: float(text) for key, text in entry["arguments"].items()}), entry["by"])


def _levels(levels: Any) -> Any:
    return levels if isinstance(levels, str | None) else list(levels)


def _write_matrix(writer: Writer, name: str, covariance: Covariance) -> Entry:
    if isinstance(covariance.matrix, Diagonal):
        matrix = sparse.diags_array(covariance.matrix.variances, format="csr")
    else:
        assert isinstance(covariance.matrix, Explicit)
        matrix = covariance.matrix.matrix
    if sparse.issparse(matrix):
        return {part: writer.array(f"{name}-{part}", getattr(matrix, part)) for part in CSR_PARTS}
    return {"values": writer.array(name, matrix)}


def _read_matrix(reader: Reader, entry: Entry, size: int) -> Any:
    if "values" in entry:
        return reader.array(entry["values"])
    return sparse.csr_array(tuple(reader.array(entry[part]) for part in CSR_PARTS), (size, size))


def _write_std(writer: Writer, name: str, std: Any) -> Any:
    if isinstance(std, Vector):
        return {
            "space": labels.write_space(writer, f"{name}-labels", std.space),
            "values": writer.array(name, std.values),
        }
    if isinstance(std, pd.Series):
        return labels.write_series(writer, name, std.astype(np.float64))
    return std if isinstance(std, float) else writer.array(name, std)


def _read_std(reader: Reader, entry: Any) -> Any:
    match entry:
        case {"space": space, "values": values}:
            return Vector(reader.array(values), labels.read_space(reader, space))
        case {"index": _}:
            return labels.read_series(reader, entry)
        case {"array": _}:
            return reader.array(entry)
    return float(entry)


def _write_keys(writer: Writer, name: str, within: Any) -> list[Any] | None:
    if within is None:
        return None
    entries: list[Any] = []
    for k, key in enumerate(grouping.as_keys(within)):
        if isinstance(key, pd.Series):
            entries.append({"table": labels.write_series(writer, f"{name}-within-{k}", key)})
        elif isinstance(key, pd.IntervalIndex):
            entries.append({"intervals": labels.write_index(writer, f"{name}-within-{k}", key)})
        elif isinstance(key, pd.Grouper):
            options = {o: getattr(key, o, None) for o in ("key", "level", "closed", "label", "origin", "offset")}
            options["freq"] = None if key.freq is None else key.freq.freqstr
            entries.append({"grouper": {o: str(value) for o, value in options.items() if value is not None}})
        else:
            entries.append(key)
    return entries


def _read_keys(reader: Reader, entries: list[Any] | None) -> list[Any] | None:
    def read(entry: Any) -> Any:
        match entry:
            case {"table": table}:
                return labels.read_series(reader, table)
            case {"intervals": intervals}:
                return labels.read_index(reader, intervals)
            case {"grouper": options}:
                return pd.Grouper(**options)
        return entry

    return None if entries is None else [read(entry) for entry in entries]
