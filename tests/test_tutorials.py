"""The steps of each tutorial work in an empty folder, and print what its page shows."""

import pytest

from docs.tools import tutorials


@pytest.mark.slow
@pytest.mark.parametrize("page", tutorials.PAGES, ids=lambda page: page.name)
def test_a_tutorial(page, tmp_path_factory):
    figures = tmp_path_factory.mktemp("figures")
    faults = tutorials.follow(page, tmp_path_factory.mktemp("reader"), figures)
    assert not faults, "\n".join(faults)
    drawn = [path.relative_to(figures) for path in figures.rglob("*.png")]
    assert drawn
    assert all((tutorials.DOCS / path).is_file() for path in drawn), "Run python docs/tools/tutorials.py."


def test_a_page_that_shows_other_output_is_found_out(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "Save it as `a.py`:\n\n```python\nprint(1)\n```\n\nTo the end of\n`a.py`:\n\n```python\nprint(2)\n```\n\n"
        "```console\n$ python a.py\n...\n3\n```\n\n```python\nprint(4)\n```\n\n```text\n5\n```\n",
        "utf-8",
    )
    faults = tutorials.follow(page, tmp_path, tmp_path)
    assert [fault.split("the step prints")[1].split() for fault in faults] == [["1", "2"], ["4"]]
