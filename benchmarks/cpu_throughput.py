"""SmolLM2-135M in float32 on this CPU: lorafleet through HTTP with streaming, beside Transformers with PEFT.

16 requests of 128 random prompt tokens and 64 greedy new ones, 8 at a time; rank 16 on all seven projections.
"""

import asyncio
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp
import torch
import transformers
from peft import LoraConfig, get_peft_model

from lorafleet.cli import DEMO_MODEL

REQUESTS, AT_ONCE, PROMPT, NEW, ROUNDS = 16, 8, 128, 64, 3
ADAPTERS = [f"adapter{number}" for number in range(AT_ONCE)]


def prompt():
    return random.choices(range(100, 49000), k=PROMPT)


async def serve_all(url, names):
    async def client(name):
        for _ in range(REQUESTS // AT_ONCE):
            body = {"model": name, "prompt": prompt(), "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
            async with session.post("/v1/completions", json=body | {"stream": True}) as response:
                assert b'"finish_reason":"length"' in await response.read()

    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(*map(client, names))


def generate_all(model, **options):
    for _ in range(REQUESTS // AT_ONCE):
        ids = torch.tensor([prompt() for _ in range(AT_ONCE)])
        model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), min_new_tokens=NEW, max_new_tokens=NEW, **options
        )


def rate(work):
    began = time.monotonic()
    work()
    return REQUESTS * NEW / (time.monotonic() - began)


def main(folder):
    base, copy = (transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32) for _ in range(2))
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft = get_peft_model(copy, config, ADAPTERS[0])
    for name in ADAPTERS[1:]:
        peft.add_adapter(name, config)
    peft.eval().save_pretrained(folder, save_embedding_layers=False)

    command = [sys.executable, "-m", "lorafleet", "serve", DEMO_MODEL, "--adapter-dir", folder, "--device", "cpu"]
    with subprocess.Popen([*command, "--port", "0", "--grpc-port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"curl (\S+?)/v1", line)))
            cases = {
                "lorafleet, base only": lambda: asyncio.run(serve_all(url, [DEMO_MODEL] * AT_ONCE)),
                "lorafleet, 8 adapters": lambda: asyncio.run(serve_all(url, ADAPTERS)),
                "Transformers, base only": lambda: generate_all(base),
                "Transformers + PEFT, 8 adapters": lambda: generate_all(peft, adapter_names=ADAPTERS),
            }
            rounds = [{name: rate(work) for name, work in cases.items()} for _ in range(ROUNDS)]
        finally:
            server.terminate()
    for name in cases:
        rates = [one[name] for one in rounds]
        print(f"{name:<32} {statistics.median(rates):6.1f} output tokens/s ({min(rates):.1f} to {max(rates):.1f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as adapters:
        main(adapters)
