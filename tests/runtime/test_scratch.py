import numpy as np
import pytest

import fipsdask as fd
from fipsdask.linalg.arrays import fetch
from fipsdask.runtime.scratch import Scratch, release_pages


def test_large_values_wait_in_private_files_that_go_with_their_folder(tmp_path):
    value = {"rows": np.arange(10**5.0).reshape(100, -1).T, "name": "tile"}
    with Scratch(tmp_path) as scratch:
        held = scratch.put(value)
        loaded = fetch(held)
        release_pages()
        np.testing.assert_array_equal(loaded["rows"], value["rows"])
        assert not loaded["rows"].flags.writeable
        assert scratch.folder.stat().st_mode & 0o077 == 0
    assert not list(tmp_path.iterdir())
    with pytest.raises(fd.StoreError, match="is gone"):
        fetch(held)


def test_a_workdir_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fd.PlanError, match=r"Cannot write to the scratch folder .*file"):
        Scratch(tmp_path / "file")
