"""Replace a file so that a reader, or a run that is killed, finds the old content or the new and never a part."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fipsdask.runtime.places import Store


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` unless an error is raised.

    By default the draft has a fixed name, so the next write clears up after one that was killed. Writers that may
    meet must each name a draft of their own, on the same file system.
    """
    draft = draft or path.with_name(f"{path.name}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(place: Store, text: str) -> None:
    """Write a small file in that way, or an object, which always appears whole."""
    if isinstance(place, Path):
        with replacing(place) as draft:
            draft.write_text(text, "utf-8")
    else:
        place.write_text(text)
