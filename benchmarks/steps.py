"""The host's work for one decode step, in the scheduler and in the shard, with no process, socket or device."""

import random
import statistics
import time
from array import array
from itertools import count
from unittest.mock import patch

import torch
import triton

from benchmarks.harness import show, show_ratio
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import Adapter, Sequence
from lorafleet_shard.config.families import llama
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.platform.device import Device
from lorafleet_shard.runner.model_runner import ModelRunner, choose_backend

STEPS = 300  # in each round
ROUNDS = 7


class Traffic:
    """A scheduler with a steady number of waiting sequences. One ends and another starts about every other step."""

    def __init__(self, rows, waiting, adapters):
        sizes = {"prefill_tokens": 8192, "context": 2048, "block_tokens": 16, "blocks": 128 * rows}
        self.scheduler = Scheduler(pb.Capacity(rows=rows, pages=2 * rows, slots=2 * rows, **sizes))
        self._num_sequences = rows + waiting
        self._num_adapters = adapters
        self._ids = count()
        self._random = random.Random(0)
        self._sequence_in_row = {}
        self._result = None

    def step(self):
        """The next step, and the scheduler's milliseconds for taking in the last result and building it."""
        scheduler = self.scheduler
        pick = self._random.randrange
        while len(scheduler.sequences) < self._num_sequences:
            prompt = array("i", self._random.choices(range(64), k=pick(256, 768)))
            sequence = Sequence(
                id=next(self._ids),
                adapter=Adapter(digest=str(pick(self._num_adapters)), pages=1),
                tokens=prompt,
                max_length=len(prompt) + pick(64, 960),
                sampling=pb.Sampling(top_p=1),
                end_tokens=frozenset(),
            )
            scheduler.submit(sequence)
        began = time.perf_counter()
        if self._result:
            scheduler.step_done(self._result)
        step = scheduler.next_step()
        milliseconds = 1000 * (time.perf_counter() - began)
        # The rest stands in for a shard, which loads adapters at once and always samples token 0.
        for load in step.loads:
            scheduler.adapter_ready(pb.LoadResult(digest=load.digest))
        self._sequence_in_row |= {start.row: start.sequence for start in step.starts}
        sampled = [self._sequence_in_row[row] for row, samples in zip(step.rows, step.samples, strict=True) if samples]
        zeros = [0] * len(sampled)
        self._result = pb.StepResult(step=step.step, sequences=sampled, tokens=zeros, logprobs=zeros)
        return step, milliseconds


def scheduling():
    """The scheduler's time for a step, which should not grow with the queue or the number of adapters."""
    small = Traffic(256, waiting=400, adapters=200)
    large = Traffic(256, waiting=4000, adapters=2000)
    for _ in range(STEPS):  # until the batch is full and steady
        small.step()
        large.step()
    small_ms = []
    large_ms = []
    for _ in range(ROUNDS):
        small_ms.append(statistics.mean(small.step()[1] for _ in range(STEPS)))
        large_ms.append(statistics.mean(large.step()[1] for _ in range(STEPS)))
    show("Scheduling 256 rows, 400 waiting on 200 adapters, ms", small_ms, most=1, digits=2)
    show("The same with 4,000 waiting on 2,000 adapters, ms", large_ms, digits=2)
    show_ratio("  as a ratio", large_ms, small_ms, most=1.2)


@patch.object(triton.runtime.KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: None)
@patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # so that a kernel that did not run picks token 0
def preparing():
    """The shard's time on the host for a decode step with the Triton back end.

    Graphs and kernels do nothing here, and tensors are so small that only the cost of the calls counts.
    """
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 64}
    model_config = llama({"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 2048} | sizes)
    device = Device("cpu", "float32", model_config)
    device.triton = True
    device.capture = lambda work: lambda: None
    torch.set_num_threads(1)
    dummy_weights = Checkpoint(None, model_config, device.torch_device, device.dtype)
    decoder = Decoder(model_config, dummy_weights, choose_backend(device)[0], Collectives())
    decoder.forward = lambda x, *_: x
    traffic = Traffic(128, waiting=128, adapters=32)
    runner = ModelRunner(decoder, traffic.scheduler.capacity, device)
    means = []
    while len(means) < ROUNDS:
        times = []
        while len(times) < STEPS:
            data = traffic.step()[0].SerializeToString()
            began = time.perf_counter()
            step = pb.StepRequest.FromString(data)
            wait_for_result = runner.launch(step)
            result = wait_for_result()
            if len(step.tokens) == len(result.tokens) == 128:  # a full batch with no prompt in it
                times.append(1000 * (time.perf_counter() - began))
        means.append(statistics.mean(times))
    show("The shard's host work for a 128-row decode step, ms", means, most=1, digits=2)


if __name__ == "__main__":
    scheduling()
    preparing()
