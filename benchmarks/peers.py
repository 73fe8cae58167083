"""Starts what the CPU benchmark compares: this checkout, an earlier commit, Transformers, vLLM and llama.cpp."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from peft import PeftModel

from benchmarks.harness import SERVE, serving

ROOT = Path(__file__).parent.parent
PACKAGE_FOLDERS = (".", "router", "shard", "proto")


def export_commit(commit, folder):
    """Writes a commit's files into a new folder. Returns False if this clone lacks the commit."""
    try:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return True


def lorafleet(source, model, *flags):
    """Serves from the code in the folder `source`, whichever copy is installed."""
    path = os.pathsep.join(str(source / folder) for folder in PACKAGE_FOLDERS)
    serve = [sys.executable, "-P", *SERVE[1:]]  # without -P, the current folder would come before PYTHONPATH
    return serving(*serve, model, "--device", "cpu", *flags, env={"PYTHONPATH": path})


def check_source(server, source):
    """Fails unless every process of the server runs the code in `source`, and not an installed copy.

    It starts Python with each process's options, folder and variables, and asks where that finds the package.
    """
    for process in server.processes():
        arguments = process.cmdline()
        if "-m" not in arguments:
            continue
        flag_index = arguments.index("-m")
        package = arguments[flag_index + 1].partition(".")[0]
        question = [*arguments[:flag_index], "-c", f"import {package}; print({package}.__file__)"]
        found = subprocess.check_output(question, cwd=process.cwd(), env=process.environ(), text=True).strip()
        if not Path(found).resolve().is_relative_to(source.resolve()):
            raise RuntimeError(f"{package} should run from {source}, but runs from {found}")


def transformers_base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def transformers_peft(model, adapters, names):
    peft = PeftModel.from_pretrained(transformers_base(model), adapters / names[0], names[0])
    for name in names[1:]:
        peft.load_adapter(adapters / name, name)
    return peft.eval()


def generate(model, workload, **options):
    """Output tokens/s of one batch. The workload's batches would run one after another, all at this rate."""
    ids = torch.randint(workload.vocab, (workload.concurrency, workload.prompt_tokens))
    new = workload.output_tokens
    began = time.perf_counter()
    model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new, **options
    )
    return len(ids) * new / (time.perf_counter() - began)


def vllm(environment, model, adapters, names):
    """With no `names`, LoRA support stays off: it slows the base even when no request uses an adapter."""
    command = [environment / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", model, "--served-model-name", "base", "--dtype", "float32", "--enforce-eager"]
    if names:
        command += ["--enable-lora", "--max-loras", len(names), "--max-lora-rank", 16]
        command += ["--lora-modules", *(f"{name}={adapters / name}" for name in names)]
    env = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # or it keeps a core for its front end, which is half of a small machine
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    return serving(*command, env=env)


def llama_cpp(environment, model, folder, workload):
    """The base alone, as float16, with a slot for each request that is open at once."""
    gguf = folder / "base.gguf"
    convert = [sys.executable, environment / "llama.cpp/convert_hf_to_gguf.py", model, "--outtype", "f16"]
    env = os.environ | {"PYTHONPATH": str(environment / "converter"), "HF_HUB_OFFLINE": "1"}
    converted = subprocess.run([*convert, "--outfile", gguf], env=env, capture_output=True, text=True, check=False)
    if converted.returncode:
        raise RuntimeError(f"llama.cpp cannot convert {model}:\n{converted.stderr[-4000:]}")
    slots = workload.concurrency
    context = 2 * (workload.prompt_tokens + workload.output_tokens)
    command = [environment / "build/bin/llama-server", "--model", gguf, "--alias", "base", "--offline", "--no-ui"]
    command += ["--threads", torch.get_num_threads(), "--parallel", slots, "--ctx-size", slots * context]
    command += ["--cache-ram", 0]  # no prompt comes twice, so saving finished ones would only cost it time
    return serving(*command)
