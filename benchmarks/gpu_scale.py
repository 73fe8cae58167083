"""The sizes of the GPU benchmark's model and loads: in full, and tiny for a rehearsal."""

from dataclasses import dataclass, replace

from lorafleet.cli.bench.workload import Workload

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
RANK = 16


@dataclass(frozen=True)
class Scale:
    config: dict
    flags: tuple
    memory_limit: int
    reference: Workload
    counts: tuple  # of adapters; the pool holds the last
    fleet: int
    zipf: Workload  # a third of each measured run
    samples: int  # for each latency
    streams: Workload  # whose gaps are watched
    newcomers: Workload  # each of which brings an adapter that the server has not seen
    mixed: int  # adapters in the loads of `gpu_traffic`
    long_row: Workload  # which ends before `streams` do
    steady: Workload
    probes: Workload  # first tokens, which all come while `steady` runs
    high_rank: int
    small_memory_limit: int
    least_small_kv_tokens: int


FULL = Scale(
    LLAMA_3_8B | {"max_position_embeddings": 32_768},  # for the long row
    ("--device", "cuda", "--dtype", "bfloat16"),
    memory_limit=42 << 30,
    reference=Workload(256, 128, prompt_tokens=512, output_tokens=128, vocab=128_000),
    counts=(0, 1, 8, 32, 64, 128),
    fleet=2000,
    zipf=Workload(256, 128, prompt_tokens=512, output_tokens=128, vocab=128_000, choice="zipf"),
    samples=9,
    streams=Workload(32, 32, prompt_tokens=512, output_tokens=600, vocab=128_000),
    newcomers=Workload(40, 40, prompt_tokens=8, output_tokens=1, rate=10),
    mixed=32,
    long_row=Workload(1, 1, prompt_tokens=32_000, output_tokens=300, vocab=128_000),
    steady=Workload(256, 256, prompt_tokens=512, output_tokens=128, vocab=128_000, rate=25),
    probes=Workload(15, 15, prompt_tokens=512, output_tokens=1, vocab=128_000, rate=2.5, seed=1),
    high_rank=64,
    small_memory_limit=21 << 30,
    least_small_kv_tokens=20_000,
)
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 64}
TINY = Scale(
    LLAMA_3_8B | ONE_HEAD | {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64},
    ("--device", "cpu", "--max-batch-size", 2, "--max-batch-prefill-tokens", 4),
    memory_limit=64 << 20,
    reference=Workload(2, 2, prompt_tokens=2, output_tokens=2, vocab=64),
    counts=(0, 2),
    fleet=6,
    zipf=Workload(1, 2, prompt_tokens=1, output_tokens=1, vocab=64, choice="zipf"),
    samples=1,
    streams=Workload(1, 1, prompt_tokens=2, output_tokens=3, vocab=64),
    newcomers=Workload(1, 1, prompt_tokens=2, output_tokens=1, vocab=64, rate=10),
    mixed=1,
    long_row=Workload(1, 1, prompt_tokens=4, output_tokens=2, vocab=64),
    steady=Workload(1, 1, prompt_tokens=1, output_tokens=2, vocab=64, rate=25),
    probes=Workload(1, 1, prompt_tokens=1, output_tokens=1, vocab=64, rate=10),
    high_rank=32,
    small_memory_limit=32 << 20,
    least_small_kv_tokens=64,
)


def load(server, scale, names):
    if names:
        server.run(replace(scale.newcomers, requests=len(names), concurrency=8, rate=None), names)
