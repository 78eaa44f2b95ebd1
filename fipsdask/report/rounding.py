"""Round results to the digits that their uncertainty supports."""

import math
from collections.abc import Mapping
from typing import Any

from fipsdask.solvers.gaussian.protocol import Estimate

FORMS = {
    "reduction": ".0%",
    "count": ",.0f",
    "elements": ",.0f",
    "effective_size": ",.0f",
    "r_hat": ".3f",
    "scales_off": ",.1f",
    "probability": ".3f",
    "tail_probability": ".3f",
    "within_interval": ".0%",
    **{
        f"{stage}_{name}": form
        for stage in ("prior", "posterior")
        for name, form in (("coverage", ".0%"), ("correlation", ".2f"))
    },
}
# The first of these that a row has sets its digits.
SPREADS = ("posterior_std", "std", "fitted_std", "predicted_std", "posterior_rmse", "rmse")
SCORES = ("log_density", "reduced_chi2")  # which are in other units than their rows' spreads
FINEST, COARSEST = -6, 5  # the powers of ten of a last digit between which numbers are written out


def rounded(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the cells to show, by heading. A mean shares a cell with its std, and an estimate with its error."""
    spread = next((row[name] for name in SPREADS if name in row), math.nan)
    cells, joined = {}, set[str]()
    for name, value in row.items():
        if name in joined:
            continue
        if isinstance(value, str):
            cells[name] = value
        elif name.endswith("mean") and (std := name.removesuffix("mean") + "std") in row:
            cells[name.removesuffix("_mean")] = plus_minus(value, row[std])
            joined.add(std)
        elif name == "lower" and "upper" in row:
            cells["95% interval"] = interval(value, row["upper"], spread)
            joined.add("upper")
        else:
            own = math.nan if name in SCORES else spread
            cells[name] = f"{value:{FORMS[name]}}" if name in FORMS and math.isfinite(value) else number(value, own)
            if (error := f"{name}_error") in row:
                cells[name] += f" ± {row[error]:.2g}"
                joined.add(error)
    return cells


def number(value: float, std: float = math.nan) -> str:
    """Return a value down to the second digit of its std. With none, it gets three digits, and two decimals."""
    if not math.isfinite(value):
        return str(value)
    if not 0 < std < math.inf:
        return f"{value:,.2f}" if 1 <= abs(value) < 1e9 else f"{value:#.3g}" if value else "0"
    last = _power(std, 2) - 1
    value = round(float(value), -last) + 0.0  # which leaves no sign on a zero
    if FINEST <= last <= COARSEST:
        return f"{value:,.{max(-last, 0)}f}"
    return f"{value:.{min(_power(value, 15) - last, 15)}e}" if value else "0"


def _power(value: float, digits: int) -> int:
    """Return the power of ten of a number's first digit, once it is rounded."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def plus_minus(mean: float, std: float) -> str:
    return "flat" if std == math.inf else f"{number(mean, std)} ± {number(std, std)}"


def interval(low: float, high: float, std: float = math.nan) -> str:
    std = (high - low) / 4 if math.isnan(std) else std
    return f"{number(low, std)} to {number(high, std)}"


def with_error(estimate: Estimate) -> str:
    return f"{estimate.value:,.2f}" + (f" ± {estimate.error:.2g} (Monte Carlo error)" if estimate.error else "")
