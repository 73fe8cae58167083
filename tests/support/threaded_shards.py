"""A group of shards as threads of this process, which checks a model's split without starting a server."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import torch

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.kernels.cpu.matmul import linear_method
from lorafleet_shard.loader.service import Loader
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.interface import load_model
from lorafleet_shard.runner.model_runner import ModelRunner
from tests.support.models import prompt
from tests.support.stack import CAPACITY, make_device


def collectives_among_threads(num_shards):
    """For each shard, the collectives that the decoder uses."""
    barrier = threading.Barrier(num_shards, timeout=60)
    terms = {}

    def all_reduce(shard, x):
        terms[shard] = x.clone()
        barrier.wait()
        x.copy_(sum(terms[one] for one in range(num_shards)))
        barrier.wait()
        return x

    return [SimpleNamespace(num_shards=num_shards, all_reduce=partial(all_reduce, i)) for i in range(num_shards)]


def assert_shards_agree(model, name, tmp_path):
    """With this adapter, each of three shards gives the hidden states of a single one."""
    tokens = prompt(12)
    step = pb.StepRequest(rows=[0], positions=[0], counts=[len(tokens)], samples=[False], tokens=tokens)
    step.starts.add(row=0, slot=1)
    step.new_blocks.extend([0, 0, 1])

    def hidden_states(num_shards):
        cache = tmp_path / str(num_shards)
        launch = pb.Launch(
            model_dir=str(model.folder),
            adapter_dirs=[str(model.adapters)],
            cache_dir=str(cache),
            dtype="float32",
            shards=num_shards,
            neighbours=range(num_shards),
        )
        adapter = Loader(launch).prepare(pb.PrepareRequest(name=name, max_pages=CAPACITY["pages"]))
        runners = []
        configs = load_model_config(model.folder).split(num_shards)
        for config, collectives in zip(configs, collectives_among_threads(num_shards), strict=True):
            device = make_device("cpu", config)
            decoder = load_model(config, model.folder, device, linear_method, collectives)
            runner = ModelRunner(decoder, pb.Capacity(**CAPACITY), device)
            done = queue.SimpleQueue()
            load = pb.Load(digest=adapter.digest, slot=1, pages=range(adapter.pages))
            runner.workspace.pool.load(load, cache, done.put)
            assert done.get(timeout=60) is None
            runners.append(runner)
        with ThreadPoolExecutor(num_shards) as threads:
            return list(threads.map(lambda runner: runner.forward(runner.accept(step)), runners))

    [expected] = hidden_states(1)
    for found in hidden_states(3):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
