"""Which names lead to an adapter in a local folder."""

from lorafleet_shard.loader.sources.folders import FolderSource


def test_names_reach_nested_folders_and_links_but_nothing_outside(tmp_path):
    root = tmp_path / "root"
    for folder in (root / "acme/café support", root / ".hidden", tmp_path / "outside"):
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").touch()
    (root / "linked").symlink_to(tmp_path / "outside")
    (root / "acme/loop").symlink_to(root)
    sources = FolderSource(str(root))
    assert list(sources.names()) == ["acme/café support", "linked"]
    assert sources.look("acme/café support").is_adapter
    for name in (
        "../outside",
        str(tmp_path / "outside"),
        "acme/../linked",
        "linked/",
        "acme",
        ".hidden",
        "a\0",
        "x" * 999,
    ):
        snapshot = sources.look(name)
        assert not (snapshot and snapshot.is_adapter), name
