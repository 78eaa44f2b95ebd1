"""Follow a tutorial as its reader would. `python docs/tools/tutorials.py [PAGE ...]` redraws the tutorials' figures.

A page's steps are its blocks of code, in order:

- A block after a line that ends with "as `NAME`:" is saved as that file, and one after "end of `NAME`:" is added to it.
- The commands of a `console` block are run. They must print the lines below them, where "..." stands for any text.
- Any other `python` block is a cell of a notebook. It must print the `text` block that comes straight after it.
- An image under `figures/` is the file of that name which the steps so far have made.
"""

import doctest
import io
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from fipsdask.demo import folder, world

DOCS = Path(__file__).resolve().parents[1]
PAGES = sorted(DOCS.glob("tutorial-*.md"))
STEP = re.compile(
    r"(?:(?P<how>as|end\sof)\s`(?P<file>[\w.]+)`:\n\n)?^```(?P<kind>\w+)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```)?"
    r"|^!\[[^]]*\]\((?P<image>figures/[^)]+)\)",
    re.MULTILINE | re.DOTALL,
)
PROGRAMS = {"python": [sys.executable], "fipsdask": [sys.executable, "-m", "fipsdask"]}


def follow(page: Path, place: Path, figures: Path) -> list[str]:
    """Do a page's steps in an empty folder, put its images under `figures`, and return where the page is wrong."""
    text, names, faults = page.read_text("utf-8"), {}, []
    if "\nfipsdask demo\n" in text:  # only its files are needed, and its run has a test of its own
        folder.write(world.simulate(), place / "fipsdask-demo")
    for step in STEP.finditer(text):
        if step["image"]:
            (made,) = place.rglob(Path(step["image"]).name)
            (target := figures / step["image"]).parent.mkdir(parents=True, exist_ok=True)
            made.copy(target)
        elif step["file"]:
            with (place / step["file"]).open("w" if step["how"] == "as" else "a", encoding="utf-8") as file:
                file.write(step["code"])
        elif step["kind"] == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", step["code"]):
                faults += _differences(command, shown, _printed_by(command, place))
        elif step["kind"] == "python":
            with chdir(place), redirect_stdout(io.StringIO()) as printed:
                exec(step["code"], names)
            faults += _differences(step["code"], step["printed"] or "", printed.getvalue())
    return faults


def _printed_by(command: str, place: Path) -> str:
    program, *arguments = shlex.split(command)
    done = subprocess.run([*PROGRAMS[program], *arguments], cwd=place, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def _differences(step: str, shown: str, printed: str) -> list[str]:
    if doctest.OutputChecker().check_output(shown, printed, doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS):
        return []
    return [f"For\n{step}\nthe page shows\n{shown}\nbut the step prints\n{printed}"]


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        with tempfile.TemporaryDirectory() as place:
            print(*follow(page, Path(place), DOCS) or [f"{page.name} shows what its steps print."], sep="\n")
