"""The file in which a run leaves its figures. Reading it takes no lock and writes nothing, so no run is disturbed."""

import json
import socket
import time
from dataclasses import asdict, replace

import psutil

from fipsdask.errors import StoreError
from fipsdask.monitor.figures import Figures
from fipsdask.runtime.files import write_whole
from fipsdask.runtime.places import Store

FILE, REPORT = "status.json", "performance.html"
SILENT_SECONDS = 120  # after which a run on another host counts as killed; NFS may show a file a minute late
CLOCK_SLACK = 5.0


def write(folder: Store, figures: Figures) -> None:
    write_whole(folder / FILE, json.dumps(asdict(figures)))


def read(folder: Store) -> Figures | None:
    """Return the last figures of the last run, if there was one."""
    figures = _load(folder / FILE)
    if figures is None or figures.state != "running" or _is_alive(figures):
        return figures
    if (latest := _load(folder / FILE)) != figures:  # it ended just now, or another began
        return latest
    return replace(figures, state="killed")


def _load(path: Store) -> Figures | None:
    try:
        return Figures.of(json.loads(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError, TypeError:
        raise StoreError(f"{path}, the status of the last run, is damaged. The next run replaces it.") from None


def _is_alive(figures: Figures) -> bool:
    if figures.host != socket.gethostname():
        return time.time() - figures.updated < SILENT_SECONDS
    try:
        process = psutil.Process(figures.process)
        # A process that is younger than the run has only inherited its number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < figures.started + CLOCK_SLACK
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
