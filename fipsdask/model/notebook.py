"""How objects look in a notebook: small tables of what they already hold, with all text escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

SHOWN = 5  # rows at either end of a long table
LEFT = 'style="text-align:left"'


def table(title: str, rows: Iterable[Sequence[Any]], headings: Sequence[str] = ()) -> str:
    lines = [_row("th", headings), *(_row("td", row) for row in rows)]
    return f"<div><strong>{escape(title)}</strong><table>{''.join(lines)}</table></div>"


def _row(tag: str, cells: Sequence[Any]) -> str:
    # Notebooks typeset what stands between two dollar signs, unless a tag parts them.
    texts = (escape(str(cell)).replace("$", "<span>$</span>") for cell in cells)
    return f"<tr>{''.join(f'<{tag} {LEFT}>{text}</{tag}>' for text in texts)}</tr>" if cells else ""


def sizes(title: str, blocks: Mapping[str, Mapping[str, pd.Index]], facts: Mapping[str, Any] | None = None) -> str:
    """Describe an object by the blocks of each of its spaces, and some further facts."""
    rows = [
        (role, f"{block}: {len(index):,} by {', '.join(index.names)}")
        for role, own in blocks.items()
        for block, index in own.items()
    ]
    return table(title, [*rows, *(facts or {}).items()])


def labelled(title: str, blocks: Mapping[str, pd.Index], values: Sequence[float] | Any = None) -> str:
    """Show the first and last labels of each block, with their values if there are any."""
    parts, start = [], 0
    for block, index in blocks.items():
        size = len(index)
        ends = list(range(size)) if size <= 2 * SHOWN else [*range(SHOWN), *range(size - SHOWN, size)]
        frame = index[ends].to_frame(index=False).astype(str)
        rows, headings = frame.to_numpy().tolist(), list(frame)
        if values is not None:
            rows = [[*row, f"{values[start + k]:.6g}"] for row, k in zip(rows, ends, strict=True)]
            headings.append("value")
        if size > len(ends):
            rows.insert(SHOWN, ["…"] * len(headings))
        parts.append(table(f"{title}, block {block}: {size:,}", rows, headings))
        start += size
    return "".join(parts)
