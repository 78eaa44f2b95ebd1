"""Find where a run file's runs write, without the large libraries that checking all of the file takes."""

import tomllib
from contextlib import suppress
from pathlib import Path

lazy from fipsdask.runtime.places import Store

OWN = ".fipsdask"  # the folder in the output of what runs keep for themselves


def output_of(file: Path) -> Store:
    with suppress(ValueError, KeyError, TypeError, RuntimeError):
        output = tomllib.loads(file.read_text("utf-8-sig"))["output"]
        if ":/" not in output:
            return (file.parent / Path(output).expanduser()).resolve()
    from fipsdask.study.settings.loading import load

    return load(file).output  # which words the fault
