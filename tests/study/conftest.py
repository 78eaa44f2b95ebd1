import pytest

from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.study.towers_of_name import Towers
from tests.towers import Campaign


@pytest.fixture
def campaign(tmp_path):
    return Campaign(tmp_path).write()


@pytest.fixture
def built():
    """Return the job of a run file, with its files read."""
    return lambda path: ingest(prepare(load(path)))


@pytest.fixture(scope="session")
def towers(tmp_path_factory):
    return Towers(tmp_path_factory.mktemp("towers"))
