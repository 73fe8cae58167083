"""The formula behind `plan` and the CPU's budget, against the memory that is really taken."""

import tracemalloc
from itertools import accumulate

import pytest
import torch
import transformers

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.executor.budget import make_budget
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.sizes import auto_dtype, shard_info
from lorafleet_shard.models import load_model_config
from lorafleet_shard.warmup import probe
from tests.support.models import TinyModel, prompt
from tests.support.stack import Stack


def peak_bytes(work):
    """The most that PyTorch's tensors take, plus the most that NumPy's arrays and Python's objects do."""
    tracemalloc.start()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return arrays + max(accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    "shape",
    [pytest.param({"vocab_size": 30000}, marks=pytest.mark.slow), {"hidden_size": 384, "intermediate_size": 1536}],
)
def test_the_scratch_formula_covers_the_worst_steps_and_is_not_far_above_them(tmp_path, shape):
    tiny = TinyModel(tmp_path, max_position_embeddings=4096, **shape)
    names = [tiny.add_adapter(str(rank), rank).name for rank in (512, 16, 17, 18)]
    tables = {"vocab": tiny.base.config.vocab_size + 8000, "modules_to_save": ["embed_tokens", "lm_head"]}
    names.append(tiny.add_adapter("tables", use_dora=True, **tables).name)
    model = load_model_config(tiny.folder)
    limits = {"memory_limit": 400 << 20, "max_batch_size": 32, "max_batch_prefill_tokens": 512}
    budget = make_budget(Settings("", **limits), shard_info(model, "float32", "cpu", False, 1 << 40))
    stack = Stack(tiny, "cpu", **{field.name: value for field, value in budget.capacity.ListFields()})
    workspace = stack.runner.workspace
    assert budget.weights == sum(weight.nbytes for weight in tiny.base.parameters())
    assert budget.adapters == workspace.pool.pages.nbytes
    assert budget.kv == sum(cache[:, 16:].nbytes for cache in workspace.kv_caches)
    assert choose_lora_layout(model, triton=False).pages(model, 16) == stack.prepare("16").pages

    warm_up = peak_bytes(lambda: probe.warm_up(stack.runner))
    adapters = {name: stack.prepare(name) for name in names}
    stack.prepare = adapters.get  # the loader is another process, outside the budget
    requests = [(names[i % 5], prompt(4090 if i == 31 else 2, i), 4) for i in range(32)]
    sampling = {"temperature": 1, "top_p": 0.9, "top_k": 20000, "typical_p": 0.9, "top_logprobs": 20}

    def with_everything(sequence):
        sequence.rules = probe.STRICTEST_RULES
        sequence.scores = pb.Scores()

    traffic = peak_bytes(lambda: stack.generate(requests, with_everything, **sampling))
    assert budget.scratch / 4 < max(warm_up, traffic) <= budget.scratch


@pytest.mark.parametrize(
    ("family", "saved", "chosen"),
    [
        ("llama", "float16", "float16"),
        ("llama", "float32", "bfloat16"),
        ("gemma2", "float16", "bfloat16"),
        ("gemma3_text", "float16", "bfloat16"),
    ],
)
def test_a_gpu_keeps_a_models_float16_unless_its_family_overflows_that(tmp_path, family, saved, chosen):
    transformers.AutoConfig.for_model(family, dtype=saved).save_pretrained(tmp_path)
    assert [auto_dtype(load_model_config(tmp_path), device) for device in ("cuda", "cpu")] == [chosen, "float32"]
