"""The pycon examples of the README and the docs run, and print what they show."""

import doctest
import re
from pathlib import Path

import pytest

from docs.tools import keys

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```pycon\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if ">>>" in page.read_text("utf-8")]


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "simulation.md")) for page in PAGES],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    examples = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(examples)
    assert result.attempted, "Examples must stand in blocks marked pycon."
    assert not result.failed


def test_the_design_names_only_modules_that_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/design.md").read_text("utf-8"))
    files = [path.as_posix() + "/" * path.is_dir() for top in ("fipsdask", "tests") for path in (ROOT / top).rglob("*")]
    assert len(named) > 20
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_page_of_keys_is_that_of_the_settings():
    assert keys.PAGE.read_text("utf-8") == keys.page(), "Run python docs/tools/keys.py."


def test_the_index_lists_every_page():
    listed = re.findall(r"(?m)^- \[.+?\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text("utf-8"))
    assert sorted([*listed, "index.md"]) == sorted(page.name for page in ROOT.glob("docs/*.md"))
