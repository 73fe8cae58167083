"""Copying an adapter's pages into the LoRA pool."""

import io

import torch

from tests.support.stack import Stack


def test_the_staged_copy_that_a_gpu_uses_puts_each_page_in_its_place(tiny, monkeypatch):
    pool = Stack(tiny, "cpu").runner.workspace.pool
    monkeypatch.setattr("lorafleet_shard.lora.pool.STAGING_BYTES", 2 * pool.pages[0].nbytes)
    source = torch.randn(5, pool.pages.shape[1])
    pages = [9, 0, 4, 30, 5]
    pool._copy_staged(io.BytesIO(source.numpy().tobytes()), pages)
    assert torch.equal(pool.pages[pages], source)
    assert pool.pages.count_nonzero() == source.numel()
