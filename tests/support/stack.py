"""The real loader, scheduler and runner in one process, for tests that need many models or a look inside."""

import queue
from array import array
from dataclasses import dataclass, field, replace
from itertools import count

import pytest
import torch

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission.sequences import last_occurrence
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import BASE, Adapter, Failure, Sequence
from lorafleet_shard.loader.service import Loader
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.interface import load_model
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.platform.device import Device
from lorafleet_shard.runner.model_runner import ModelRunner, choose_backend
from lorafleet_shard.warmup import probe

TRITON = [pytest.param("interpreter", marks=pytest.mark.interpreter), pytest.param("gpu", marks=pytest.mark.gpu)]
BACKENDS = ["cpu", *TRITON]
CAPACITY = {
    "rows": 12,
    "prefill_tokens": 40,
    "context": 128,
    "block_tokens": 16,
    "blocks": 96,
    "pages": 1024,
    "slots": 8,
}


def make_device(backend, model, dtype="float32"):
    device = Device("cuda" if backend == "gpu" else "cpu", "float32", model)
    device.triton = backend != "cpu"
    device.dtype_name, device.dtype = dtype, getattr(torch, dtype)
    return device


def with_layers(model_config, **changes):
    """The config with these changes to every layer."""
    return replace(model_config, layers=tuple(replace(layer, **changes) for layer in model_config.layers))


@dataclass
class Answer:
    adapter: str | None
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    failure: str | None = None


class Stack:
    def __init__(self, model, backend, dtype="float32", quantize="", **capacity):
        self.model = model
        self.capacity = pb.Capacity(**CAPACITY | capacity)
        model_config = load_model_config(model.folder, quantize)
        self.device = device = make_device(backend, model_config, dtype)
        self.decoder = load_model(model_config, model.folder, device, choose_backend(device)[0], Collectives())
        self.runner = ModelRunner(self.decoder, self.capacity, device)
        probe.check_transformers_model(self.runner, self.decoder)
        self.scheduler = Scheduler(self.capacity)
        self._cache = model.adapters.parent / f"packed-{backend}-{dtype}"
        launch = pb.Launch(model_dir=str(model.folder), dtype=dtype, triton=device.triton, cache_dir=str(self._cache))
        launch.MergeFrom(pb.Launch(quantize=quantize, shards=1, neighbours=[0]))
        launch.adapter_dirs.append(str(model.adapters))
        self._loader = Loader(launch)
        self._ids = count()
        self.steps = []
        self._invocations = {}

    def prepare(self, name):
        reply = self._loader.prepare(pb.PrepareRequest(name=name, max_pages=self.capacity.pages))
        self._invocations[name] = tuple(reply.invocation)
        return Adapter(reply.digest, reply.pages)

    def generate(self, requests, change=None, **sampling):
        """Runs (adapter, prompt, new tokens) requests together, two steps in flight. `change` gets each sequence."""
        answers = {}
        scheduler = self.scheduler
        launched = []
        for name, prompt, new in requests:
            adapter = self.prepare(name) if name else BASE
            options = pb.Sampling(logprobs=True, **{"top_p": 1} | sampling)
            sequence = Sequence(next(self._ids), adapter, array("i", prompt), len(prompt) + new, options, frozenset())
            if invocation := self._invocations.get(name):
                sequence.adapter_start = last_occurrence(invocation, sequence.tokens)
            if change:
                change(sequence)
            scheduler.submit(sequence)
            answers[sequence.id] = Answer(name, prompt)
        while scheduler.sequences or launched:
            while step := scheduler.next_step():
                for one in step.loads:
                    self._load(one)
                self.steps.append(step)
                launched.append(self.runner.launch(step))
            for output in scheduler.step_done(launched.pop(0)()):
                answer = answers[output.sequence]
                if isinstance(output, Failure):
                    answer.failure = output.reason
                else:
                    answer.tokens.append(output.token)
                    answer.logprobs.append(output.logprob)
        return list(answers.values())

    def assert_matches_peft(self, requests):
        for answer, (_, _, new) in zip(self.generate(requests), requests, strict=True):
            assert len(answer.tokens) == new, answer.failure
            self.model.assert_matches(answer.adapter, answer.prompt, answer.tokens, answer.logprobs)

    def _load(self, load):
        done = queue.SimpleQueue()
        self.runner.workspace.pool.load(load, self._cache, done.put)
        assert done.get(timeout=60) is None
        self.scheduler.adapter_ready(pb.LoadResult(digest=load.digest))
