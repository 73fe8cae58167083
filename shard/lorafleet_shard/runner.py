"""One step, from its message to its result: check, forward, sample."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.device import Device
from lorafleet_shard.ends import Ends
from lorafleet_shard.kernels import Backend, Forward, Ints
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.decoder import Decoder, Multiplier
from lorafleet_shard.rows import Checked, Rows
from lorafleet_shard.sampling import Sampled, Sampler
from lorafleet_shard.scoring import Scoring
from lorafleet_shard.steering import Steering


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
        self._steering = Steering(capacity, decoder.model.vocab, device)
        self._scoring = Scoring(self._ends, self._sampler, capacity.rows, device)
        self._last_sampled = device.zeros(capacity.rows, dtype=torch.int64)
        self.graphs = self._backend.capture()

    def launch(self, step: pb.StepRequest) -> Callable[[], pb.StepResult]:
        """Starts the step. On a GPU only the function returned waits for it, so the next can be launched meanwhile."""
        checked, hidden = self.forward(step)
        result = pb.StepResult(epoch=step.epoch, step=step.step, failures=checked.failures)
        batch, samples, device = checked.batch, checked.samples, self._device
        if hidden is None:
            return lambda: result

        scores = self._scoring.launch(hidden, batch) if self._scoring.pending else None
        state, outputs = self._rows.state[batch.rows[samples]], []
        if samples.any():
            last, rows = device.upload(np.stack([batch.firsts + batch.counts - 1, batch.rows])[:, samples])
            logits = self._ends.logits(hidden.index_select(0, last), state["slot"])
            sampled = self._sample(logits, state, checked, result)
            self._last_sampled.index_copy_(0, rows, sampled.tokens)
            outputs = [device.download(tensor) for tensor in vars(sampled).values()]
        launched = device.mark()

        def finish() -> pb.StepResult:
            device.wait(launched)
            if outputs:
                _report(result, state["sequence"].tolist(), state["top_logprobs"].tolist(), *outputs)
            if scores:
                scores(result)
            return result

        return finish

    def forward(self, step: pb.StepRequest, eager: bool = False) -> tuple[Checked, Tensor | None]:
        """The step's sound entries and, if there are any, their hidden states."""
        if len(changes := self._rows.update(step)):
            self._backend.set_blocks(changes)
        for start in step.starts:
            valid = self._rows.state["valid"][start.row]
            self._scoring.start(start, valid and start.scores)
            if valid and start.HasField("rules"):
                self._steering.start(start)
        checked = self._rows.check(step)
        if not len(checked.tokens):
            return checked, None
        return checked, self._backend.run(
            self._ends.embed(self._feed(checked), checked.batch.slots), checked.batch, eager
        )

    def _sample(self, logits: Tensor, state: NDArray[np.void], checked: Checked, result: pb.StepResult) -> Sampled:
        lengths = (checked.batch.starts + checked.batch.counts)[checked.samples]
        if not len(lines := state["steered"].nonzero()[0]):
            return self._sampler.sample(logits, state, lengths)
        rows = checked.batch.rows[checked.samples]

        def steer(own: Tensor, some: Ints) -> None:
            self._steering.apply(own, rows[some], lengths[some])

        sampled = self._sampler.sample(logits, state, lengths, steer)
        result.failures.update(self._steering.record(rows[lines], lengths[lines], lines, sampled.tokens))
        return sampled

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
        if math.isnan(logprobs[i]) and sequence not in result.failures:
            result.failures[sequence] = "the model's logits are NaN or infinite; a wider --dtype may cure an overflow"
        elif width:
            result.top[sequence].tokens.extend(top_tokens[i][:width])
            result.top[sequence].logprobs.extend(top_logprobs[i][:width])
