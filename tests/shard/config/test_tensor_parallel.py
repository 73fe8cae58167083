"""How a model is partitioned among shards, and the memory budget of such a group."""

from hypothesis import given
from hypothesis import strategies as st

from lorafleet_router.executor.budget import merge_shard_infos
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.sizes import shard_info

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


@given(st.integers(1, 12), st.integers(1, 9), st.integers(108, 30000), st.integers(108, 999), st.data())
def test_partitions_cover_everything_once_and_each_query_head_meets_its_kv_head(
    kv_heads, group, intermediate, vocab, data
):
    shards = data.draw(st.integers(1, kv_heads * group))
    heads = kv_heads * group
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 2 * heads}
    model = llama(
        {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": intermediate, "vocab_size": vocab} | shape
    )
    configs = model.split(shards)
    partitions = [config.partitions[0] for config in configs]
    assert len(partitions) == shards
    assert all(config.vocab_range for config in configs)
    assert [token for config in configs for token in config.vocab_range] == list(range(vocab))
    for name, size in ("heads", heads), ("intermediate", intermediate):
        assert [x for partition in partitions for x in getattr(partition, name)] == list(range(size))
    for partition in partitions:
        assert all(partition)
        queries_per_kv = len(partition.heads) // len(partition.kv_heads)
        paired_kv_heads = [kv_head for kv_head in partition.kv_heads for _ in range(queries_per_kv)]
        assert [head // group for head in partition.heads] == paired_kv_heads


def test_a_groups_budget_has_the_largest_needs_and_the_least_memory():
    model = llama({"model_type": "llama", "num_hidden_layers": 80, "vocab_size": 32000} | LLAMA_70B)
    whole = shard_info(model, "bfloat16", "cuda", True, 0).sizes
    parts = [shard_info(part, "bfloat16", "cuda", True, (80 - part.shard % 4) << 30) for part in model.split(6)]
    group = merge_shard_infos(parts)
    assert group.free_memory == 77 << 30
    assert group.sizes.block == whole.block // 4  # two of the eight KV heads
    assert whole.weights / 6 < group.sizes.weights < whole.weights / 5
    assert {part.sizes.page for part in parts} == {group.sizes.page}
