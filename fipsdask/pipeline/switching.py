"""Replace several files at one instant.

Each file first becomes a link to its old content, by way of one shared link. One rename turns that link to the new
contents. Then each becomes a plain file again. So whenever a run is killed, the files are all old or all new.
"""

import errno
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from fipsdask.runtime.files import replacing

FOLDER = ".fipsdask-switch"


def switch(folder: Path, changes: Mapping[Path, Path | None]) -> None:
    """Give each file below `folder` the content of its draft, or remove it if it has none.

    Where the file system has no links, that is done one by one, in the order of `changes`.
    """
    (work := folder / FOLDER).mkdir()
    try:
        try:
            _prepare(work, changes)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            for target, draft in changes.items():  # a file system without links allows nothing better
                target.unlink() if draft is None else draft.replace(target)
            return
        with replacing(work / "targets") as listing:
            listing.write_text(json.dumps([os.path.relpath(target, folder) for target in changes]))
        for number, target in enumerate(changes):
            with replacing(target, work / "link") as link:
                link.symlink_to(os.path.relpath(work / "current" / str(number), target.parent))
        (work / "next").replace(work / "current")
    finally:
        settle(folder)


def _prepare(work: Path, changes: Mapping[Path, Path | None]) -> None:
    for link, side, files in (("current", "old", changes), ("next", "new", changes.values())):
        (work / side).mkdir()
        (work / link).symlink_to(side)
        for number, file in enumerate(files):
            if file is not None and file.exists():
                (work / side / str(number)).hardlink_to(file)


def settle(folder: Path) -> None:
    """Turn the links of a switch into the files that they show."""
    work = folder / FOLDER
    names = json.loads((work / "targets").read_text()) if (work / "targets").exists() else []
    for number, name in enumerate(names):
        if (folder / name).is_symlink():
            shown = work / "current" / str(number)
            shown.replace(folder / name) if shown.exists() else (folder / name).unlink()
    shutil.rmtree(work, ignore_errors=True)
