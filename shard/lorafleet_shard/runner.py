"""One step, from its message to its result: check, forward, sample."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.device import Device
from lorafleet_shard.ends import Ends
from lorafleet_shard.kernels import Backend, Forward
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.decoder import Decoder, Multiplier
from lorafleet_shard.rows import Checked, Rows
from lorafleet_shard.sampling import Sampler


def choose_backend(device: Device) -> tuple[Multiplier, Callable[[Forward, Memory], Backend]]:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton import backend as triton

        return triton.multiplier, triton.TritonBackend
    from lorafleet_shard.kernels.cpu import backend as cpu

    return cpu.multiplier, cpu.CpuBackend


class Runner:
    def __init__(self, decoder: Decoder, capacity: pb.Capacity, device: Device) -> None:
        self._device = device
        self.memory = Memory(decoder.model, capacity, device)
        self._backend = choose_backend(device)[1](decoder.forward, self.memory)
        self._rows = Rows(capacity, self.memory.row_blocks, self.memory.pool.vocab)
        self._ends = Ends(decoder, self.memory.pool, device.kind)
        self._sampler = Sampler(device, self._backend.noise)
        self._last_sampled = device.zeros(capacity.rows, dtype=torch.int64)
        self.graphs = self._backend.capture()

    def launch(self, step: pb.StepRequest) -> Callable[[], pb.StepResult]:
        """Starts the step. On a GPU only the function returned waits for it, so the next can be launched meanwhile."""
        checked, hidden = self.forward(step)
        result = pb.StepResult(epoch=step.epoch, step=step.step, failures=checked.failures)
        batch, samples, device = checked.batch, checked.samples, self._device
        if hidden is None:
            return lambda: result

        state, outputs = self._rows.state[batch.rows[samples]], []
        if samples.any():
            last, rows = device.upload(np.stack([batch.firsts + batch.counts - 1, batch.rows])[:, samples])
            logits = self._ends.logits(hidden.index_select(0, last), state["slot"])
            sampled = self._sampler.sample(logits, state, (batch.starts + batch.counts)[samples])
            self._last_sampled.index_copy_(0, rows, sampled.tokens)
            outputs = [device.download(tensor) for tensor in vars(sampled).values()]
        launched = device.mark()

        def finish() -> pb.StepResult:
            device.wait(launched)
            if outputs:
                _report(result, state["sequence"].tolist(), state["top_logprobs"].tolist(), *outputs)
            return result

        return finish

    def forward(self, step: pb.StepRequest, eager: bool = False) -> tuple[Checked, Tensor | None]:
        """The step's sound entries and, if there are any, their hidden states."""
        if len(changes := self._rows.update(step)):
            self._backend.set_blocks(changes)
        checked = self._rows.check(step)
        if not len(checked.tokens):
            return checked, None
        return checked, self._backend.run(
            self._ends.embed(self._feed(checked), checked.batch.slots), checked.batch, eager
        )

    def _feed(self, checked: Checked) -> Tensor:
        """The step's token ids on the device, with each row's last sampled token where the router left a gap."""
        rows = np.repeat(checked.batch.rows, checked.batch.counts)
        tokens, owners = self._device.upload(np.stack([checked.tokens, rows]))
        return torch.where(tokens == LAST_SAMPLED, self._last_sampled.index_select(0, owners), tokens)


def _report(result: pb.StepResult, sequences: list[int], widths: list[int], *sampled: Tensor) -> None:
    tokens, logprobs, top_tokens, top_logprobs = (tensor.tolist() for tensor in sampled)
    result.sequences.extend(sequences)
    result.tokens.extend(tokens)
    result.logprobs.extend(logprobs)
    for i, (sequence, width) in enumerate(zip(sequences, widths, strict=True)):
        if math.isnan(logprobs[i]):
            result.failures[sequence] = "the model's logits are NaN or infinite; a wider --dtype may cure an overflow"
        elif width:
            result.top[sequence].tokens.extend(top_tokens[i][:width])
            result.top[sequence].logprobs.extend(top_logprobs[i][:width])
