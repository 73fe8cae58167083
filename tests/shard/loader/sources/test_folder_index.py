"""A large folder is listed cheaply, and its listing follows every change."""

import os
import shutil

import pytest

from lorafleet_shard.loader.sources import CONFIG, folder_index
from lorafleet_shard.loader.sources.folder_index import FolderIndex


@pytest.fixture(autouse=True)
def every_tree_is_large(monkeypatch):
    monkeypatch.setattr(folder_index, "SMALL_TREE", 0)
    monkeypatch.setattr(folder_index, "WATCHED_FOLDERS", 5)
    monkeypatch.setattr(folder_index, "SWEEP_SECONDS", 1000)


def add(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).touch()


@pytest.fixture
def root(tmp_path):
    for number in range(30):
        add(tmp_path / f"root/acme/{number}")
    return tmp_path / "root"


def read_afresh(root):
    return FolderIndex(str(root)).names()


def test_a_second_listing_reads_no_folder_and_checks_only_a_few(root, monkeypatch):
    monkeypatch.setattr(folder_index, "TICK_SECONDS", 0)
    index = FolderIndex(str(root))
    assert len(index.names()) == 30
    checked = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", None)
        patch.setattr(os, "stat", lambda path, stat=os.stat: checked.append(path) or stat(path))
        names = index.names()
    assert (len(names), len(checked)) == (30, 5)


def test_new_and_deleted_adapters_show_in_the_next_listing(root):
    index = FolderIndex(str(root))
    names = set(index.names())
    (root / "beta/late").mkdir(parents=True)
    add(root / "acme/new")
    shutil.rmtree(root / "acme/3")
    assert set(index.names()) == names ^ {"acme/new", "acme/3"}
    add(root / "beta/late")
    shutil.rmtree(root / "acme")
    assert index.names() == ["beta/late"]


def test_a_sweep_finds_changes_anywhere(root, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_index, "SWEEP_SECONDS", 0)
    add(tmp_path / "v1/old")
    add(tmp_path / "v2/new")
    (root / "link").symlink_to(tmp_path / "current")
    index = FolderIndex(str(root))
    for change, names in (
        (lambda: add(root / "acme/0/checkpoint-5"), {"acme/0/checkpoint-5"}),
        (lambda: (root / "acme/0" / CONFIG).unlink(), {"acme/0"}),
        (lambda: (tmp_path / "v1").rename(tmp_path / "current"), {"link/old"}),
        (
            lambda: shutil.rmtree(tmp_path / "current") or (tmp_path / "current").symlink_to("v2"),
            {"link/old", "link/new"},
        ),
        (lambda: (root / "acme/1/loop").symlink_to(root), set()),
    ):
        before = set(index.names())
        change()
        assert set(index.names()) == before ^ names
        assert index.names() == read_afresh(root)


def test_a_mount_whose_times_never_change_is_read_again_in_the_end(root, monkeypatch):
    monkeypatch.setattr(FolderIndex, "_is_current", lambda *_: True)
    index = FolderIndex(str(root))
    index.names()
    add(root / "new")
    assert "new" not in index.names()
    monkeypatch.setattr(folder_index, "REREAD_SECONDS", 0)
    assert "new" in index.names()
