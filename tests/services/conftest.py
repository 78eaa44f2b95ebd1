"""The servers that several modules use."""

import pytest

from tests.buckets import cluster_apart, s3_server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A connection to a server with the bucket "stores", at which the AWS variables point."""
    with s3_server(tmp_path_factory.mktemp("weed")) as connection:
        yield connection


@pytest.fixture(scope="module")
def apart(s3, tmp_path_factory):
    """The default client, with two workers that have the keys, but see no test's `tmp_path` nor each other's disk."""
    with cluster_apart(tmp_path_factory.getbasetemp()) as client:
        yield client
