"""A run's plan counts what is still to read, each stage, and the memory of the run's own process."""

import pytest

import fipsdask as fd
from fipsdask.pipeline import stages
from fipsdask.pipeline.forecast import memory
from fipsdask.pipeline.job import prepare
from fipsdask.study.settings.loading import load


def planned(campaign, more="", **keys):
    return prepare(load(campaign.run_file(more, **keys))).plan


def test_only_new_files_are_still_to_read(campaign):
    prepared = prepare(settings := load(campaign.run_file()))
    before = prepared.plan.demand.reading
    assert before.files > 0
    assert before.nbytes > 0
    stages.ingest(prepared)
    assert prepare(settings).plan.facts["still to read"] == "nothing"


def test_the_time_is_that_of_all_stages(campaign):
    plain = planned(campaign)
    assert list(plain.stages) == ["start", "reading", "solve", "publishing"]
    errors = 'std = "4 ppb"\nunknown = { prior = "lognorm", s = 0.5 }'
    more = planned(campaign, "[draws]\ncount = 1_000_000\n[calibration]", errors=errors)
    assert list(more.stages) == ["start", "reading", "solve", "Unknowns", "draws", "checks", "publishing"]
    assert more.seconds == pytest.approx(sum(more.stages.values()))
    assert more.seconds > plain.seconds


def test_what_this_process_cannot_hold_is_refused_before_reading(campaign, monkeypatch):
    monkeypatch.setattr(memory, "MEMORY_LIMIT", planned(campaign).client_bytes + 1e5)
    many = [k / 5000 for k in range(1, 5000)]
    with pytest.raises(fd.PlanError, match=r"own process would need .* tables of \d+ rows .* fewer tables"):
        planned(campaign, f"[draws]\nquantiles = {many}\n[prediction]")
    assert not (campaign.folder / "result").exists()
