from hypothesis import given
from hypothesis import strategies as st

from lorafleet_router.executor.budget import tightest
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.sizes import shard_info
from lorafleet_shard.config.tensor_parallel import share_out

SEVENTY = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


@given(st.integers(1, 12), st.integers(1, 9), st.integers(108, 30000), st.integers(108, 999), st.data())
def test_shares_cover_everything_once_and_each_query_head_meets_its_kv_head(kv_heads, group, ffn, vocab, data):
    shards = data.draw(st.integers(1, kv_heads * group))
    shares = share_out(kv_heads * group, kv_heads, ffn, vocab, shards)
    assert len(shares) == shards
    for name, size in ("heads", kv_heads * group), ("ffn", ffn), ("vocab", vocab):
        assert [x for share in shares for x in getattr(share, name)] == list(range(size))
    for share in shares:
        assert all(share)
        each = len(share.heads) // len(share.kv_heads)
        assert [head // group for head in share.heads] == [kv for kv in share.kv_heads for _ in range(each)]


def test_a_groups_budget_has_the_largest_needs_and_the_least_memory():
    model = llama({"model_type": "llama", "num_hidden_layers": 80, "vocab_size": 32000} | SEVENTY)
    whole = shard_info(model, "bfloat16", "cuda", True, 0).sizes
    parts = [shard_info(part, "bfloat16", "cuda", True, (80 - part.shard % 4) << 30) for part in model.split(6)]
    group = tightest(parts)
    assert group.free_memory == 77 << 30
    assert group.sizes.block == whole.block // 4  # two of the eight KV heads
    assert whole.weights / 6 < group.sizes.weights < whole.weights / 5
    assert {part.sizes.page for part in parts} == {group.sizes.page}
