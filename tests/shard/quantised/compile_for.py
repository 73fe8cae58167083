"""`compile_for.py TARGET DTYPE`: compiles the kernels for packed weights, without launching them.

Prints, as JSON, each variant's shared memory, and how many more variants other token counts asked for.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorafleet_shard.kernels.triton.quantised import multiplier
from lorafleet_shard.quantised.formats import Stored, quantise
from lorafleet_shard.quantised.products import CHECKED_TOKENS
from lorafleet_shard.quantised.schemes import Scheme

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
target, dtype = GPUTarget(*TARGETS[sys.argv[1]]), getattr(torch, sys.argv[2])
variants, launch = {}, triton.JITFunction.run


def compile_only(kernel, *args, grid, warmup, **kwargs):
    compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
    variants[compiled.hash] = compiled.name, compiled.metadata.shared


triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
triton.JITFunction.run = compile_only

late, stored = 0, Stored("", {"weight": torch.ones(8, 4096)}, (8, 4096), torch.device("cpu"))
for kind, group, start in (("int4", 128, 16), ("nf4", 64, 0), ("fp8", 0, 0)):
    weight = quantise(stored, Scheme("dense", kind, group)).packed(range(8), range(start, 4096))
    product = multiplier(weight, torch.zeros(8, dtype=dtype) if start else None)
    for counts in (CHECKED_TOKENS, (16, 32, 33, 128, 129, 512)):
        before = len(variants)
        for tokens in counts:
            product(torch.zeros(tokens, 4096 - start, dtype=dtype))
    late += len(variants) - before
print(json.dumps({"variants": list(variants.values()), "late": late}))
