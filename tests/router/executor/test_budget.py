"""The memory budget, for the shapes of real models on real GPUs. Nothing is loaded."""

import operator
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafleet.cli import parse
from lorafleet_router.config import Settings
from lorafleet_router.errors import StartError
from lorafleet_router.executor.budget import make_budget
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.gemma import gemma3_text
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.sizes import shard_info
from tests.support.simulation import make_sequence

GIB = 1 << 30


def shape(layers, hidden, ffn, heads, kv_heads, vocab, context, tied=False):
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
    }
    return llama(config)


LLAMA_70B = shape(80, hidden=8192, ffn=28672, heads=64, kv_heads=8, vocab=128256, context=8192)
MODELS = {
    "SmolLM2-135M": shape(30, hidden=576, ffn=1536, heads=9, kv_heads=3, vocab=49152, context=8192, tied=True),
    "Llama-3.2-1B": shape(16, hidden=2048, ffn=8192, heads=32, kv_heads=8, vocab=128256, context=131072, tied=True),
    "Llama-2-7B": shape(32, hidden=4096, ffn=11008, heads=32, kv_heads=32, vocab=32000, context=4096),
    "Mistral-7B": shape(32, hidden=4096, ffn=14336, heads=32, kv_heads=8, vocab=32000, context=32768),
    "Qwen2.5-7B": shape(28, hidden=3584, ffn=18944, heads=28, kv_heads=4, vocab=152064, context=32768),
    "Llama-3-8B": shape(32, hidden=4096, ffn=14336, heads=32, kv_heads=8, vocab=128256, context=8192),
    "Qwen2.5-32B": shape(64, hidden=5120, ffn=27648, heads=40, kv_heads=8, vocab=152064, context=32768),
    "half of Llama-3-70B": LLAMA_70B.split(2)[0],
}
GEMMA_27B = gemma3_text(
    {
        "model_type": "gemma3_text",
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "vocab_size": 262208,
        "sliding_window": 1024,
    }
)
STATE_BYTES = 50 << 20  # about what a sequence keeps in the recurrent layers of a model of 9 billion weights
FREE_GIB = {"RTX 4080": 15.3, "L4": 21.8, "RTX 4090": 23.1, "A100": 39, "L40S": 44, "H100": 78.6, "H200": 139}
LLAMA_8B = replace(MODELS["Llama-3-8B"], max_model_len=131072)


def gpu_info(model, free_gib):
    return shard_info(model, "bfloat16", "cuda", triton=True, free_memory=int(free_gib * GIB))


def budget(flags, free_gib=80, extra_scratch=0):
    settings = parse(["serve", "model", *flags.split()], {})[1]
    return make_budget(settings, gpu_info(LLAMA_8B, free_gib), extra_scratch)


def amounts(found):
    capacity = found.capacity
    return [capacity.blocks, capacity.rows, capacity.prefill_tokens, capacity.context, capacity.pages]


def assert_nothing_shrinks(budgets):
    assert all(found.total <= found.limit for found in budgets)
    for smaller, larger in pairwise(budgets):
        assert all(map(operator.le, amounts(smaller), amounts(larger))), f"{smaller.table()}\n{larger.table()}"


@pytest.mark.parametrize("name", MODELS)
def test_every_card_with_room_beside_the_weights_serves_a_batch_and_a_larger_card_no_less(name):
    model = MODELS[name]
    cards = [gpu_info(model, free) for free in FREE_GIB.values()]
    roomy = [card for card in cards if card.default_memory_limit > card.sizes.weights + 5 * GIB]
    budgets = [make_budget(Settings(name), card) for card in roomy]
    assert len(budgets) >= 2
    assert_nothing_shrinks(budgets)
    for found in budgets:
        assert found.capacity.context >= 4096
        assert found.capacity.rows >= 16
        assert found.capacity.pages >= 4 * choose_lora_layout(model, triton=True).pages(model, rank=16)
        assert found.kv > 2 * found.adapters or found.capacity.rows == 256


@pytest.mark.parametrize(
    ("name", "device", "flags"),
    [
        ("Llama-3-8B", "cuda", {}),
        ("Llama-3-8B", "cuda", {"adapter_memory_fraction": 0.05}),
        ("Llama-3-8B", "cuda", {"max_total_tokens": 8000, "max_batch_size": 100}),
        ("half of Llama-3-70B", "cuda", {}),
        ("Llama-3.2-1B", "cuda", {}),
        ("SmolLM2-135M", "cpu", {}),
        ("SmolLM2-135M", "cpu", {"max_batch_total_tokens": 5000}),
    ],
)
def test_a_higher_limit_never_gives_less_cache_or_less_of_anything_else(name, device, flags):
    needs = shard_info(MODELS[name], "bfloat16", device, triton=device == "cuda", free_memory=1 << 40)
    lowest = needs.sizes.weights + (3 * GIB if device == "cuda" else GIB // 16)
    coarse = [int(lowest * 1.01**n) for n in range(120)]
    # A step of a fifth of a block shows what rounding to pages and blocks does.
    fine = [start + n * needs.sizes.block // 5 for start in (lowest, 3 * lowest) for n in range(100)]
    limits = sorted(coarse + fine)
    assert_nothing_shrinks([make_budget(Settings(name, memory_limit=limit, **flags), needs) for limit in limits])


def test_llama_3_8b_in_21_gib_has_20000_kv_tokens_and_32_rows():
    found = budget("--memory-limit 21GiB")
    assert found.capacity.blocks * 16 >= 20_000
    assert found.capacity.rows >= 32
    assert found.adapters > 8 * 84e6
    assert found.total > 0.99 * found.limit


def test_a_cpus_default_limit_shrinks_nothing_for_a_small_model():
    info = shard_info(MODELS["SmolLM2-135M"], "float32", "cpu", triton=False, free_memory=16 * GIB)
    found = make_budget(Settings("model"), info)
    assert not found.notes
    assert found.capacity.blocks * 16 >= 36_000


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
    usual = budget("")
    corrected = budget("", extra_scratch=GIB)
    assert (corrected.scratch - usual.scratch, usual.kv - corrected.kv) == (GIB, GIB)


def test_a_pool_that_is_too_large_is_blamed_and_the_prefill_limit_is_not():
    with pytest.raises(StartError) as caught:
        budget("--adapter-memory-fraction 0.9 --max-batch-prefill-tokens 1024")
    assert all(part in str(caught.value) for part in ("weights", "scratch", "adapters", "KV cache"))
    assert re.search(r"would work: --adapter-memory-fraction 0\.7\d$", str(caught.value))


def test_weights_larger_than_the_device_name_the_memory_that_they_need():
    with pytest.raises(StartError, match=r"--memory-limit 16\d\d\dMiB would work where that much is free"):
        budget("", free_gib=12)


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--max-total-tokens 200000", "--max-total-tokens 131072"),
        ("--max-input-length 900 --max-total-tokens 900", "--max-input-length 899"),
        ("--max-batch-total-tokens 3", "--max-batch-total-tokens 16"),
    ],
)
def test_lengths_that_contradict_each_other_are_named(flags, fix):
    with pytest.raises(StartError, match=f"{fix} would work"):
        budget(flags)
    assert budget(f"{flags} {fix}").capacity.context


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
        for fix in "".join(re.findall("Any one of these would work: (.*)", str(error))).split("; "):
            assert not fix or budget(f"{flags} {fix}", free_gib)
        return
    capacity = found.capacity
    assert found.total <= found.limit <= free_gib * GIB
    assert 2 <= capacity.context <= capacity.blocks * 16 <= values.get("--max-batch-total-tokens", 1 << 30)
    assert capacity.rows == values.get("--max-batch-size", capacity.rows)
    assert capacity.prefill_tokens == values.get("--max-batch-prefill-tokens", capacity.prefill_tokens)
    if "--adapter-memory-fraction" in values:
        assert found.adapters == pytest.approx(values["--adapter-memory-fraction"] * found.limit, abs=2 << 20)
    if "--max-batch-total-tokens" not in values:
        assert capacity.context == values.get("--max-total-tokens", capacity.context)


def test_sliding_windows_let_one_request_be_several_times_as_long_as_the_cache():
    info = gpu_info(GEMMA_27B, FREE_GIB["H100"])
    grouped = make_budget(Settings(""), info).capacity
    info.ClearField("windows")
    plain = make_budget(Settings(""), info).capacity
    assert grouped.context == 131072 > 4 * plain.context
    assert grouped.blocks > 0.93 * plain.blocks  # padding takes the rest


def test_requests_that_never_outgrow_a_window_need_no_groups_and_no_padding():
    info = gpu_info(GEMMA_27B, FREE_GIB["H100"])
    found = make_budget(Settings("", max_total_tokens=1024), info)
    assert not found.capacity.windows
    assert found.kv == found.capacity.blocks * info.sizes.block


@pytest.mark.parametrize("flags", [{}, {"max_batch_total_tokens": 12_000}, {"max_batch_prefill_tokens": 100}])
def test_with_windows_the_context_never_shrinks_as_the_limit_rises_and_the_scheduler_can_start_it(flags):
    info = gpu_info(GEMMA_27B, 1000)
    limits = range(info.sizes.weights + 3 * GIB, info.sizes.weights + 24 * GIB, GIB // 3)
    budgets = [make_budget(Settings("", memory_limit=limit, **flags), info) for limit in limits]
    assert_nothing_shrinks(budgets)
    for found in budgets[::20]:
        scheduler = Scheduler(found.capacity)
        scheduler.submit(make_sequence(prompt=[1] * found.max_input, max_length=found.capacity.context))
        assert scheduler.next_step().starts


def test_recurrent_states_are_counted_and_leave_room_for_long_requests():
    info = gpu_info(MODELS["Qwen2.5-7B"], 1000)
    info.sizes.state = STATE_BYTES
    budgets = [make_budget(Settings("", memory_limit=gib * GIB), info) for gib in range(20, 100)]
    assert_nothing_shrinks(budgets)
    for found in budgets:
        capacity = found.capacity
        assert capacity.snapshots == 2 * capacity.rows
        assert found.states == (1 + capacity.rows + capacity.snapshots) * STATE_BYTES
        assert found.kv >= capacity.rows * STATE_BYTES
        assert found.adapters > min(0.3 * (found.kv + found.states), 0.19 * found.limit)
        assert f"{capacity.snapshots} snapshots" in found.table()
