"""`compile_for.py TARGET DTYPE`: warms up the real GPU back end at an 8B model's widths, compiling but not launching.

Prints, as JSON, each compiled variant's shared memory, and how many more variants later steps asked for.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard import probe
from lorafleet_shard.device import Device
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.models.families import llama
from lorafleet_shard.peers import Peers
from lorafleet_shard.runner import Runner

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
target, dtype = GPUTarget(*TARGETS[sys.argv[1]]), sys.argv[2]
if target.backend == "hip":
    torch.version.hip = "7"


class Driver:
    get_current_target = staticmethod(lambda: target)
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)


variants, launch = {}, triton.JITFunction.run


def compile_only(kernel, *args, grid, warmup, **kwargs):
    compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
    variants[compiled.hash] = compiled.name, compiled.metadata.shared


triton.runtime.driver.set_active(Driver())
triton.JITFunction.run = compile_only

sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
model = llama({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 512} | sizes)
if sys.argv[1] == "sm_80":  # Qwen2-7B's groups of seven, with every optional part
    model = replace(model, hidden=3584, ffn=18944, heads=28, kv_heads=4, windows=(4096,), qk_norm=True)
    model = replace(
        model, gelu=True, branch_norms=True, attention_cap=50.0, rope=model.rope | {"partial_rotary_factor": 0.75}
    )
if sys.argv[1] == "gfx942":  # one of six shards of a model with Gemma's wide heads
    model = replace(model, head_size=256).split(6)[0]
device = Device("cpu", dtype, model)
device.triton, device.capture = True, lambda work: work() or work
shapes, weights = model.tensors(), Checkpoint(None, model, device.where, device.dtype)
weights._random = lambda name: torch.empty(shapes[name], dtype=device.dtype)
decoder = Decoder(model, weights, lambda weight, bias: lambda x: x.new_zeros(len(x), len(weight)), Peers())
capacity = pb.Capacity(rows=32, prefill_tokens=640, context=2048, block_tokens=16, blocks=8, pages=64, slots=4)
runner = Runner(decoder, capacity, device)
probe.rehearse(runner)
warm = len(variants)
for rows, tokens, slot in ((1, 0, 1), (1, 16, 0), (3, 530, 1), (16, 513, 0), (17, 575, 2), (31, 99, 1)):
    smaller = pb.Capacity(rows=rows, prefill_tokens=tokens, context=capacity.context)
    runner.launch(probe.worst_step(smaller, slot, prefill=True))
print(json.dumps({"variants": list(variants.values()), "late": len(variants) - warm}))
