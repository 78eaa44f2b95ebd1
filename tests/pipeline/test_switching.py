import errno
import shutil
from pathlib import Path

import pytest

from fipsdask.pipeline.switching import settle, switch

OLD, NEW = {"a": "old", "gone": "old", "store/b": "old"}, {"a": "new", "store/b": "new", "added": "new"}


def shown(folder):
    return {name: (folder / name).read_text() for name in OLD | NEW if (folder / name).exists()}


@pytest.fixture
def changes(tmp_path):
    for folder, files in (("out", OLD), ("drafts", NEW)):
        (tmp_path / folder / "store").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    return {tmp_path / "out" / name: tmp_path / "drafts" / name if name in NEW else None for name in OLD | NEW}


def test_a_kill_after_any_step_leaves_all_old_or_all_new(tmp_path, changes, monkeypatch):
    moments, rename = [], Path.replace

    def copying(self, target):
        rename(self, target)
        moments.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(moments)), symlinks=True))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        switch(tmp_path / "out", changes)
    seen = [shown(moment) for moment in moments]
    assert seen == [OLD] * 5 + [NEW] * 4
    for moment, before in zip([*moments, tmp_path / "out"], [*seen, NEW], strict=True):
        settle(moment)
        assert {str(path.relative_to(moment)) for path in moment.rglob("*")} == {*before, "store"}
        assert shown(moment) == before
        assert not any(path.is_symlink() for path in moment.rglob("*"))


def test_without_links_the_files_are_replaced_in_turn(tmp_path, changes, monkeypatch):
    def unsupported(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", unsupported)
    switch(tmp_path / "out", changes)
    assert shown(tmp_path / "out") == NEW


def test_a_full_disk_is_not_taken_for_a_lack_of_links(tmp_path, changes, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "symlink_to", full)
    with pytest.raises(OSError, match="No space"):
        switch(tmp_path / "out", changes)
    assert shown(tmp_path / "out") == OLD
