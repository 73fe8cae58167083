import io

import torch

from lorafleet_shard.platform.device import cgroup_cores, cgroup_room
from tests.support.stack import Stack


def test_a_cgroup_limit_counts_idle_file_cache_as_free(tmp_path):
    for name, text in {"max": "1000\n", "current": "700\n", "stat": "anon 400\ninactive_file 250\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert cgroup_room(tmp_path) == [550]
    (tmp_path / "memory.max").write_text("max\n")
    assert cgroup_room(tmp_path) == []


def test_a_cgroup_quota_counts_in_whole_cores(tmp_path):
    for quota, cores in (("250000", [2]), ("50000", [1]), ("max", [])):
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        assert cgroup_cores(tmp_path) == cores


def test_the_staged_copy_that_a_gpu_uses_puts_each_page_in_its_place(tiny, monkeypatch):
    pool = Stack(tiny, "cpu").runner.workspace.pool
    monkeypatch.setattr("lorafleet_shard.lora.pool.STAGING_BYTES", 2 * pool.pages[0].nbytes)
    source = torch.randn(5, pool.pages.shape[1])
    pages = [9, 0, 4, 30, 5]
    pool._copy_staged(io.BytesIO(source.numpy().tobytes()), pages)
    assert torch.equal(pool.pages[pages], source)
    assert pool.pages.count_nonzero() == source.numel()
