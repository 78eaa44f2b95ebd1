"""Round a row of results to the digits that its uncertainty supports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fipsdask.solvers.gaussian.protocol import Estimate

FORMS = {
    "reduction": ".0%",
    "count": ",.0f",
    "effective_size": ",.0f",
    "r_hat": ".3f",
    "probability": ".3f",
    "within_interval": ".0%",
}
SPREADS = ("posterior_std", "std", "fitted_std", "predicted_std")  # the first that a row has sets its digits


def rounded(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the cells to show, by heading. A mean shares a cell with its std, and an estimate with its error."""
    form = next((form_for(row[name]) for name in SPREADS if name in row), ",.3f")
    cells, joined = {}, set[str]()
    for name, value in row.items():
        if name in joined:
            continue
        if isinstance(value, str):
            cells[name] = value
        elif name.endswith("mean") and (std := name.removesuffix("mean") + "std") in row:
            cells[name.removesuffix("_mean")] = f"{value:{form}} ± {row[std]:{form}}"
            joined.add(std)
        else:
            cells[name] = "nan" if np.isnan(value) else f"{value:{FORMS.get(name, form)}}"
            if (error := f"{name}_error") in row:
                cells[name] += f" ± {row[error]:.2g}"
                joined.add(error)
    return cells


def with_error(estimate: Estimate) -> str:
    return f"{estimate.value:,.2f}" + (f" ± {estimate.error:.2g} (Monte Carlo error)" if estimate.error else "")


def form_for(std: float) -> str:
    """Return the format that shows three decimals, or more if a std needs them for its first two digits."""
    if not 1e-6 < std < 1e6:
        return ".4g"
    return f".{max(3, 1 - int(np.floor(np.log10(std)))) if std < 100 else 0}f"
