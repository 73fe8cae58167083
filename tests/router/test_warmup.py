import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafleet.cli import parse
from lorafleet_router.errors import StartError
from lorafleet_router.warmup import make_budget
from lorafleet_shard.models.families import llama
from lorafleet_shard.models.sizes import info

GIB = 1 << 30
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B = llama({"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128256} | SIZES)
LLAMA_8B = replace(LLAMA_8B, context=131072)


def budget(flags, free_gib=80, extra_scratch=0):
    settings = parse(["serve", "model", *flags.split()], {})[1]
    return make_budget(settings, info(LLAMA_8B, "bfloat16", "cuda", True, int(free_gib * GIB)), extra_scratch)


def test_on_a_large_gpu_no_default_shrinks_and_128_adapters_fit():
    found = budget("")
    assert (found.capacity.rows, found.capacity.prefill_tokens, found.capacity.context) == (256, 8192, 131072)
    assert found.weights == 2 * 8_030_261_248
    assert found.adapters > 128 * 84e6
    assert not found.notes


def test_on_a_small_gpu_defaults_shrink_and_say_so():
    found = budget("", free_gib=20)
    assert found.total <= found.limit
    assert found.context_flag == "--memory-limit"
    assert "--adapter-memory-fraction shrank" in found.table()
    assert f"may have {found.capacity.context:,} tokens, not 131,072" in found.table()


def test_what_the_probe_finds_comes_out_of_the_kv_cache():
    usual, corrected = budget(""), budget("", extra_scratch=GIB)
    assert (corrected.scratch - usual.scratch, usual.kv - corrected.kv) == (GIB, GIB)


def test_f09_a_pool_that_is_too_large_is_blamed_and_the_prefill_limit_is_not():
    with pytest.raises(StartError) as caught:
        budget("--adapter-memory-fraction 0.9 --max-batch-prefill-tokens 1024")
    assert all(part in str(caught.value) for part in ("weights", "scratch", "adapters", "KV cache"))
    assert re.search(r"would work: --adapter-memory-fraction 0\.7\d$", str(caught.value))


def test_weights_larger_than_the_device_name_the_memory_that_they_need():
    with pytest.raises(StartError, match=r"--memory-limit 16\d\d\dMiB would work where that much is free"):
        budget("", free_gib=12)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--max-total-tokens 200000", "--max-total-tokens 131072"),
        ("--max-input-length 900 --max-total-tokens 900", "--max-input-length 899"),
        ("--max-batch-total-tokens 3", "--max-batch-total-tokens 16"),
    ],
)
def test_lengths_that_contradict_each_other_are_named(flags, cure):
    with pytest.raises(StartError, match=f"{cure} would work"):
        budget(flags)
    assert budget(f"{flags} {cure}").capacity.context


flag_sets = st.fixed_dictionaries(
    {},
    optional={
        "--memory-limit": st.integers(1, 100).map("{}GiB".format),
        "--adapter-memory-fraction": st.integers(0, 100).map(lambda n: n / 100),
        "--max-total-tokens": st.integers(2, 131072),
        "--max-batch-size": st.integers(1, 50_000),
        "--max-batch-prefill-tokens": st.integers(1, 500_000),
        "--max-batch-total-tokens": st.integers(16, 500_000),
    },
)


@given(flag_sets, st.sampled_from([18, 24, 80]))
def test_a_budget_fits_and_keeps_what_the_user_set_or_else_each_cure_works(values, free_gib):
    flags = " ".join(f"{flag} {value}" for flag, value in values.items())
    try:
        found = budget(flags, free_gib)
    except StartError as error:
        assert "would work" in str(error)
        for cure in "".join(re.findall("Any one of these would work: (.*)", str(error))).split("; "):
            assert not cure or budget(f"{flags} {cure}", free_gib)
        return
    capacity = found.capacity
    assert found.total <= found.limit <= free_gib * GIB
    assert 2 <= capacity.context <= capacity.blocks * 16 <= values.get("--max-batch-total-tokens", 1 << 30)
    assert capacity.rows == values.get("--max-batch-size", capacity.rows)
    assert capacity.prefill_tokens == values.get("--max-batch-prefill-tokens", capacity.prefill_tokens)
    if "--max-batch-total-tokens" not in values:
        assert capacity.context == values.get("--max-total-tokens", capacity.context)
