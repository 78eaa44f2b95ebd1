"""The schema for editors agrees with the run files that exist, and with the check that a run makes."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from fipsdask.cli import app
from fipsdask.study.settings.json_schema import run_file_schema
from fipsdask.study.settings.loading import SECTIONS

ROOT = Path(__file__).parents[2]
FILES = sorted(file for top in ("pipelines", "fipsdask", "cluster") for file in (ROOT / top).rglob("*.toml"))
PAGES = [ROOT / "README.md", ROOT / "cluster/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def editor():
    return Draft202012Validator(run_file_schema())


def faults(editor, text):
    """Editors show TOML's dates to a schema as text."""
    return list(editor.iter_errors(json.loads(json.dumps(tomllib.loads(text), default=str))))


def test_it_accepts_every_run_file(editor):
    assert len(FILES) > 8
    assert not [(file.name, fault.message) for file in FILES for fault in faults(editor, file.read_text("utf-8"))]


def test_it_accepts_every_part_of_a_run_file_in_the_manual(editor):
    pages = [
        page for page in PAGES if not page.name.startswith("tutorial")
    ]  # which add line to line, and are run whole
    parts = [part for page in pages for part in re.findall(r"(?ms)^```toml\n(.*?)^```", page.read_text("utf-8"))]
    assert len(parts) > 10
    found = [(part, fault) for part in parts for fault in faults(editor, part)]
    assert not [(part, fault.message) for part, fault in found if fault.validator != "required"]


def test_it_accepts_the_optional_keys_of_the_template(editor):
    text = (ROOT / "fipsdask/study/settings/template.toml").read_text("utf-8")
    assert not faults(editor, re.sub(r"(?m)^# (?=\w+ = |\[\w+\]$)", "", text))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("gamma = 2", "gama = 2"),
        ("gamma = 2", "gamma = 0"),
        ("method = 'state'", "method = 'stat'"),
        ("footprints.files = 'a'", "footprints.file = 'a'"),
        ("observations = [{ files = ['a'], hours = [1, 2] }]", "observations = [{ files = ['a'], hour = [1, 2] }]"),
        ("sectors.a = { files = 'a', std.total = 1 }", "sectors.a = { files = 'a', std.totl = 1 }"),
        ("sectors.a = { files = 'a', coarsen = 2 }", "sectors.a = { files = 'a', coarsen = '2' }"),
        ("sectors.a = { files = 'a', std = '5%' }", "sectors.a = { std = '5%' }"),
        ("errors.unknown = { prior = 'lognorm', s = 1 }", "errors.unknown = { prior = 'lognorm', bye = 'site' }"),
        ("scenarios.b.sectors.a.std = '5%'", "scenarios.b.sectors.a.sdt = '5%'"),
        ("scenarios.b.remove = 'errors'", "scenarios.b.output = 'other'"),
        ("cluster.kind = 'slurm'", "cluster.kind = 'slrum'"),
    ],
)
def test_it_rejects_a_slip(editor, right, wrong):
    assert not faults(editor, f"output = 'result'\n{right}")
    assert faults(editor, f"output = 'result'\n{wrong}")


def test_every_key_is_described():
    fields = {f"{title}.{key}": field for title, own in SECTIONS.items() for key, field in own.model_fields.items()}
    assert len(fields) > 250
    assert not [key for key, field in fields.items() if not field.description]


def test_init_points_editors_to_the_schema_that_is_printed(tmp_path):
    file = tmp_path / "study.toml"
    assert CliRunner().invoke(app, ["init", str(file)]).exit_code == 0
    beside = tmp_path / file.read_text("utf-8").splitlines()[0].removeprefix("#:schema ")
    assert beside.read_text("utf-8") == CliRunner().invoke(app, ["schema"]).stdout
    assert json.loads(beside.read_text("utf-8"))["required"] == ["output"]

    beside.write_text("{}")
    assert CliRunner().invoke(app, ["init", str(tmp_path / "second.toml")]).exit_code == 0
    assert beside.read_text() == "{}"


@pytest.mark.slow
def test_it_is_a_valid_schema(editor):
    Draft202012Validator.check_schema(editor.schema)
