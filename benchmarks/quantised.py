"""Each quantised format against 16-bit weights, through a real server.

On a GPU it is Llama-3-8B's shape with random weights in bfloat16, where 4 bits must decode one stream faster. On a CPU
it is SmolLM2-135M, where every format must be faster for one request. `--quality` measures what `--quantize` costs
that model.
"""

import argparse
import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.cpu import BATCHED, SINGLE
from benchmarks.gpu_scale import LLAMA_3_8B
from benchmarks.harness import SERVE, serving, show, show_ratio
from benchmarks.int4 import write_int4
from lorafleet.cli.bench.workload import Workload
from lorafleet.launch import hub
from lorafleet_shard.config.quantization import ONLINE_SCHEMES
from lorafleet_shard.config.sizes import sizes
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = 16  # the texts on which --quality is measured
PASSAGE_TOKENS = 256

BASELINE = "16-bit"
# One for each form in memory: GPTQ, compressed-tensors and fp4 run the same kernels as these.
FORMATS = {
    BASELINE: {},
    "int4": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "int4-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "fp8": {"quant_method": "fp8"},
}
QUANTIZE = {"nf4": "bitsandbytes-nf4", "int8": "bitsandbytes", "fp8": "fp8"}  # values of --quantize
GPU_STREAMS = (1, 8, 32, 128, 256)  # requests at a time


def gpu_speed(folder, names, rounds):
    """One server at a time, since each takes the whole card."""
    print(f"{torch.cuda.get_device_name()}, bfloat16")
    command = [*SERVE, folder, "--load-format", "dummy", "--device", "cuda", "--dtype", "bfloat16"]
    baseline_ms = {}
    for name in names:
        (folder / "config.json").write_text(json.dumps(LLAMA_3_8B | {"quantization_config": FORMATS[name]}))
        weight_bytes = sizes(load_model_config(folder), "bfloat16", "cuda", triton=True).weights
        show(f"{name}: weights, MiB", [weight_bytes / 2**20])
        with serving(*command) as server:
            server.run(Workload(requests=1, concurrency=1, output_tokens=2), [])
            for streams in GPU_STREAMS:
                workload = Workload(
                    requests=streams, concurrency=streams, prompt_tokens=512 if streams == 1 else 32, output_tokens=128
                )
                times = [server.run(workload, []).per_token_ms.p50 for _ in range(rounds)]
                median = show(f"  {streams} at a time, ms per token", times, digits=2)
                if name == BASELINE:
                    baseline_ms[streams] = median
                else:
                    least = 1 if streams == 1 and name in ("int4", "int4-act-order", "nf4") else None
                    show("    its speed, as a ratio to 16 bits", [baseline_ms[streams] / median], least=least, digits=2)


def cpu_speed(folder, names, rounds):
    """The servers all stay up, and take turns in each round."""
    model = hub.model_folder(MODEL, hub.EVERYTHING)
    together = replace(BATCHED, requests=BATCHED.concurrency)
    weight_bytes = {}
    servers = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            checkpoint = model
            if name.startswith("int4"):
                checkpoint = write_int4(model, folder / name, act_order=name == "int4-act-order")
            flag = QUANTIZE.get(name, "")
            weight_bytes[name] = sizes(load_model_config(checkpoint, flag), "float32", "cpu", triton=False).weights
            command = [*SERVE, checkpoint, "--device", "cpu"]
            if flag:
                command += ["--quantize", flag]
            servers[name] = stack.enter_context(serving(*command))
            servers[name].run(replace(together, output_tokens=2), [])
        alone = [{name: server.run(SINGLE, []) for name, server in servers.items()} for _ in range(rounds)]
        batched = [{name: server.run(together, []) for name, server in servers.items()} for _ in range(rounds)]

    def rates(runs, name):
        return [turns[name].output_tokens_per_second for turns in runs]

    for name in names:
        show(f"{name}: weights as planned, MiB", [weight_bytes[name] / 2**20])
        show("  one request, ms per token after the first", [turns[name].per_token_ms.p50 for turns in alone], digits=1)
        show("  one request, output tokens/s", rates(alone, name), digits=1)
        if name != BASELINE:
            least = 1.3 if name == "int4" else 1
            show_ratio("    as a ratio to 16 bits", rates(alone, name), rates(alone, BASELINE), least=least)
        show("  8 at a time, output tokens/s", rates(batched, name), digits=1)


@torch.no_grad()
def quality():
    """Perplexity on Python's own help topics, from Transformers with the weights that a shard would hold."""
    folder = hub.model_folder(MODEL, hub.EVERYTHING)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = (tokenizer(text[: 10 * PASSAGE_TOKENS]).input_ids for _, text in sorted(topics.items()))
    passages = torch.tensor([ids[:PASSAGE_TOKENS] for ids in texts if len(ids) >= PASSAGE_TOKENS][:PASSAGES])
    baseline = None
    for flag in ("", *ONLINE_SCHEMES):
        weights = Checkpoint(folder, load_model_config(folder, flag), torch.device("cpu"), torch.float32)
        for name, parameter in model.named_parameters():
            parameter.copy_(weights.tensor(name))
        logprobs = torch.cat([model(ids[None]).logits[0, :-1].log_softmax(1) for ids in passages])
        if baseline is None:
            baseline = logprobs
        perplexity = logprobs.gather(1, passages[:, 1:].reshape(-1, 1)).mean().neg().exp()
        show(f"{flag or 'unquantised'}: perplexity", [perplexity.item()], digits=2)
        same = (logprobs.argmax(1) == baseline.argmax(1)).float().mean()
        show("  likeliest token is the unquantised model's, %", [100 * same.item()], digits=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quality", action="store_true")
    flags = parser.parse_args()
    if flags.quality:
        quality()
    else:
        speed = gpu_speed if torch.cuda.is_available() else cpu_speed
        with tempfile.TemporaryDirectory() as scratch:
            speed(Path(scratch), list(dict.fromkeys([BASELINE, *flags.formats])), flags.rounds)
