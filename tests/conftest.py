"""What every test shares: the Hypothesis profile and a real cluster."""

import os

import pytest
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # so that a process without keys asks no other host for some

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
# For a longer search: pytest --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def client():
    """Two worker processes of one thread each, which are the default client until the module's last test ends."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as connected:
        yield connected


def pytest_addoption(parser):
    parser.addoption("--services", action="store_true", help="also run tests/services, which take many minutes")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "services" and not config.getoption("--services"):
            item.add_marker(pytest.mark.skip(reason="starts real servers or kills real runs, so it needs --services"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="takes many seconds, so it needs --slow"))
