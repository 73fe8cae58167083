"""Each quantised format against the unquantised model, through a real server with random weights.

On a GPU it is Llama-3-8B's shape in bfloat16, where 4 bits must decode one stream faster. On a CPU it is
SmolLM2-135M's shape in float32 on one thread, with no target. `--quality` measures what `--quantize` costs
that real model.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import transformers

from benchmarks.gpu import LLAMA_3_8B
from benchmarks.harness import SERVE, serving, show
from lorafleet import hub
from lorafleet.bench.workload import Workload
from lorafleet_shard.models import describe
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.sizes import sizes
from lorafleet_shard.quantised.schemes import BITS, WHILE_LOADING, quantisation

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_SHAPE = LLAMA_3_8B | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
PASSAGES, PASSAGE_TOKENS = 16, 256


def formats(group):
    """One for each form in memory: compressed-tensors and fp4 run the same kernels as these."""
    return {
        "unquantised": {},
        "awq": {"quant_method": "awq", "bits": 4, "group_size": group},
        "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": True},
        "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
        "fp8": {"quant_method": "fp8"},
    }


def step_ms(server, workload, gpu):
    """On a CPU it is the shard's processor time, which other work on the machine disturbs less than the clock."""
    [shard] = psutil.Process(server.pid).children()
    before, figures = sum(shard.cpu_times()[:2]), server.run(workload, [])
    return figures.per_token_ms.p50 if gpu else 1000 * (sum(shard.cpu_times()[:2]) - before) / workload.output_tokens


def speed(folder, names, rounds):
    gpu = torch.cuda.is_available()
    shape, device, dtype, group = (LLAMA_3_8B, "cuda", "bfloat16", 128) if gpu else (SMOL_SHAPE, "cpu", "float32", 64)
    single = Workload(1, 1, prompt_tokens=512 if gpu else 2, output_tokens=128 if gpu else 16)
    several, plain = replace(single, requests=8, concurrency=8), None
    limits = ("--max-batch-size", 8, "--max-batch-prefill-tokens", single.prompt_tokens * 8)
    env = {} if gpu else {"OMP_NUM_THREADS": "1"}
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, {dtype}")
    for name in dict.fromkeys(["unquantised", *names]):
        config = formats(group)[name]
        (folder / "config.json").write_text(json.dumps(shape | {"quantization_config": config}))
        show(f"{name}: weights, MiB", [sizes(describe(folder), dtype, device, gpu).weights / 2**20])
        with serving(
            *SERVE, folder, "--load-format", "dummy", "--device", device, "--dtype", dtype, *limits, env=env
        ) as server:
            server.run(replace(single, output_tokens=2), [])
            alone, together = ([step_ms(server, load, gpu) for _ in range(rounds)] for load in (single, several))
        median = show("  one stream, ms per step", alone, digits=2)
        plain = plain or median
        if found := quantisation(config, ""):
            target = 1 if gpu and BITS[found.usual.kind] == 4 else None
            show("  its speed, as a ratio to the unquantised", [plain / median], least=target, digits=2)
        show("  8 streams, ms per step", together, digits=2)


@torch.no_grad()
def quality():
    """Transformers runs the weights that a shard would hold, over the start of Python's own help topics."""
    folder = hub.model_folder(SMOL, hub.EVERYTHING)
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    texts = (tokenizer(text[: 10 * PASSAGE_TOKENS]).input_ids for _, text in sorted(topics.items()))
    passages = torch.tensor([ids[:PASSAGE_TOKENS] for ids in texts if len(ids) >= PASSAGE_TOKENS][:PASSAGES])
    plain = None
    for flag in ("", *WHILE_LOADING):
        weights = Checkpoint(folder, describe(folder, flag), torch.device("cpu"), torch.float32)
        for name, parameter in model.named_parameters():
            parameter.copy_(weights.tensor(name))
        logprobs = torch.cat([model(ids[None]).logits[0, :-1].log_softmax(1) for ids in passages])
        plain = logprobs if plain is None else plain
        perplexity = logprobs.gather(1, passages[:, 1:].reshape(-1, 1)).mean().neg().exp()
        show(f"{flag or 'unquantised'}: perplexity", [perplexity.item()], digits=2)
        same = (logprobs.argmax(1) == plain.argmax(1)).float().mean()
        show("  likeliest token is the unquantised model's, %", [100 * same.item()], digits=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(formats(0)), default=list(formats(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quality", action="store_true")
    flags = parser.parse_args()
    if flags.quality:
        quality()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            speed(Path(scratch), flags.formats, flags.rounds)
