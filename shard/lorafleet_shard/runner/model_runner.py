"""One step, from its message to its result: check, forward, sample."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.kernels import Backend, Forward, LinearMethod
from lorafleet_shard.kernels.workspace import Memory
from lorafleet_shard.models.embed_and_head import EmbedAndHead
from lorafleet_shard.models.interface import Network
from lorafleet_shard.platform.device import Device
from lorafleet_shard.runner.input_batch import ForwardBatch, InputBatch
from lorafleet_shard.sampling.logits_processors import LogitsProcessors
from lorafleet_shard.sampling.prompt_logprobs import PromptLogprobs
from lorafleet_shard.sampling.sampler import Sampled, Sampler, choose_picker
from lorafleet_shard.segments import Ints

NOT_FINITE = "the model's logits are NaN or infinite; a wider --dtype may cure an overflow"


def choose_backend(device: Device) -> tuple[LinearMethod, Callable[[Forward, Memory], Backend]]:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton import backend as triton

        return triton.multiplier, triton.TritonBackend
    from lorafleet_shard.kernels.cpu import backend as cpu
    from lorafleet_shard.kernels.cpu import matmul

    return matmul.multiplier, cpu.CpuBackend


class ModelRunner:
    def __init__(self, network: Network, capacity: pb.Capacity, device: Device) -> None:
        self._device = device
        self._peers = network.peers
        self.samples = network.model.shard == 0  # the others take its tokens, so rounding cannot make them disagree
        self.memory = Memory(network.model, capacity, device)
        self._backend = choose_backend(device)[1](network.forward, self.memory)
        self._rows = InputBatch(capacity, self.memory.row_blocks, self.memory.pool.vocab)
        self.ends = EmbedAndHead(network, self.memory.pool, device)
        self.sampler = Sampler(device, choose_picker(device))
        self._steering = LogitsProcessors(capacity, network.model.vocab, device)
        self._scoring = PromptLogprobs(self.ends, self.sampler, capacity.rows, device)
        self._last_sampled = device.zeros(capacity.rows, dtype=torch.int64)
        self.graphs = self._backend.capture()

    @torch.inference_mode()  # even with no gradients, autograd costs every call some microseconds
    def launch(self, step: pb.StepRequest) -> Callable[[], pb.StepResult]:
        """Starts the step. On a GPU only the function returned waits for it, so the next can be launched meanwhile."""
        checked = self.accept(step)
        result = pb.StepResult(epoch=step.epoch, step=step.step, failures=checked.failures)
        batch = checked.batch
        samples = checked.samples
        device = self._device
        if not len(checked.tokens):
            return lambda: result

        last = (batch.firsts + batch.counts - 1)[samples]
        scores = None
        if self._scoring.pending:
            hidden = self.forward(checked)
            scores = self._scoring.launch(hidden, batch)
            hidden = hidden.index_select(0, device.upload(last))
        else:
            hidden = self.forward(checked, last)
        rows = batch.rows[samples]
        outputs = []
        state = self._rows.state.take(rows)
        if len(rows):
            logits = self.ends.logits(hidden, state["slot"])
            if logits is not None:
                sampled = self._sample(logits, state, checked, result)
                tokens = sampled.tokens
                outputs = [device.download(tensor) for tensor in vars(sampled).values()]
            else:
                tokens = device.zeros(len(rows), dtype=torch.int64)
            self._last_sampled.index_copy_(0, device.upload(rows), self._peers.broadcast(tokens))
        launched = device.mark()

        def finish() -> pb.StepResult:
            device.wait(launched)
            if outputs:
                _report(result, state, *outputs)
            if scores:
                scores(result)
            return result

        return finish

    def accept(self, step: pb.StepRequest) -> ForwardBatch:
        """Applies the step's changes to the rows, and returns its sound entries."""
        if len(changes := self._rows.update(step)):
            self._backend.set_blocks(changes)
        for start in step.starts:
            valid = self._rows.state["valid"][start.row]
            self._scoring.start(start, valid and start.scores)
            if valid and self.samples and start.HasField("rules"):
                self._steering.start(start)
        return self._rows.check(step)

    def forward(self, checked: ForwardBatch, wanted: Ints | None = None, eager: bool = False) -> Tensor:
        """The hidden states of the wanted tokens, or of all."""
        x = self.ends.embed(self._feed(checked), checked.batch.slots)
        return self._backend.run(x, checked.batch, np.arange(len(x)) if wanted is None else wanted, eager)

    def _sample(self, logits: Tensor, state: NDArray[np.void], checked: ForwardBatch, result: pb.StepResult) -> Sampled:
        lengths = (checked.batch.starts + checked.batch.counts)[checked.samples]
        if not len(lines := state["steered"].nonzero()[0]):
            return self.sampler.sample(logits, state, lengths)
        rows = checked.batch.rows[checked.samples]

        def steer(own: Tensor, some: Ints) -> None:
            self._steering.apply(own, rows[some], lengths[some])

        sampled = self.sampler.sample(logits, state, lengths, steer)
        result.failures.update(self._steering.record(rows[lines], lengths[lines], lines, sampled.tokens))
        return sampled

    def _feed(self, checked: ForwardBatch) -> Tensor:
        """The step's token ids on the device, with each row's last sampled token where the router left a gap."""
        rows = checked.batch.rows.repeat(checked.batch.counts)
        tokens, owners = self._device.upload(np.array([checked.tokens, rows]))
        return torch.where(tokens == LAST_SAMPLED, self._last_sampled.index_select(0, owners), tokens)


def _report(result: pb.StepResult, state: NDArray[np.void], *sampled: Tensor) -> None:
    tokens, logprobs, top_tokens, top_logprobs = (tensor.numpy() for tensor in sampled)
    sequences = state["sequence"].tolist()
    widths = state["top_logprobs"]
    result.sequences.extend(sequences)
    result.tokens.extend(tokens.tolist())
    result.logprobs.extend(logprobs.tolist())
    for i in np.isnan(logprobs).nonzero()[0]:
        if sequences[i] not in result.failures:
            result.failures[sequences[i]] = NOT_FINITE
    for i in widths.nonzero()[0]:
        result.top[sequences[i]].tokens.extend(top_tokens[i, : widths[i]].tolist())
        result.top[sequences[i]].logprobs.extend(top_logprobs[i, : widths[i]].tolist())
