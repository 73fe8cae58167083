"""One step, from its message to its result: check, forward, sample."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.kernels import Backend, ForwardModel, LinearMethod
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.models.embed_and_head import EmbedAndHead
from lorafleet_shard.models.interface import Model
from lorafleet_shard.platform.device import Device
from lorafleet_shard.runner.input_batch import ForwardBatch, InputBatch
from lorafleet_shard.sampling.logits_processors import LogitsProcessors
from lorafleet_shard.sampling.prompt_logprobs import PromptLogprobs
from lorafleet_shard.sampling.sampler import Sampler, SamplerOutput, choose_sampling_kernel
from lorafleet_shard.segments import Ints

NOT_FINITE = "the model's logits are NaN or infinite; a wider --dtype may cure an overflow"


def choose_backend(device: Device) -> tuple[LinearMethod, Callable[[ForwardModel, Workspace], Backend]]:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton import backend as triton

        return triton.linear_method, triton.TritonBackend
    from lorafleet_shard.kernels.cpu import backend as cpu
    from lorafleet_shard.kernels.cpu import matmul

    return matmul.linear_method, cpu.CpuBackend


class ModelRunner:
    """Runs the router's steps on one shard. It owns the workspace, the back end, the input batch and the sampler."""

    def __init__(self, model: Model, capacity: pb.Capacity, device: Device) -> None:
        self._device = device
        self._collectives = model.collectives
        self.samples = model.config.shard == 0  # the others take its tokens, so rounding cannot make them disagree
        self.workspace = Workspace(model.config, capacity, device)
        _, make_backend = choose_backend(device)
        self._backend = make_backend(model, self.workspace)
        self._input_batch = InputBatch(capacity, self.workspace.max_blocks_per_row, self.workspace.pool.vocab_sizes)
        self.embed_and_head = EmbedAndHead(model, self.workspace.pool, device)
        self.sampler = Sampler(device, choose_sampling_kernel(device))
        self._logits_processors = LogitsProcessors(capacity, model.config.vocab_size, device)
        self._prompt_logprobs = PromptLogprobs(self.embed_and_head, self.sampler, capacity.rows, device)
        self._last_sampled = device.zeros(capacity.rows, dtype=torch.int64)
        self.graphs = self._backend.capture()

    @torch.inference_mode()  # even with no gradients, autograd costs every call some microseconds
    def launch(self, step: pb.StepRequest) -> Callable[[], pb.StepResult]:
        """Starts the step. On a GPU only the function returned waits for it, so the next can be launched meanwhile."""
        forward_batch = self.accept(step)
        result = pb.StepResult(epoch=step.epoch, step=step.step, failures=forward_batch.failures)
        batch = forward_batch.batch
        samples = forward_batch.samples
        device = self._device
        if not len(forward_batch.tokens):
            return lambda: result

        last = (batch.query_start_loc + batch.query_lens - 1)[samples]
        scores = None
        if self._prompt_logprobs.pending:
            hidden = self.forward(forward_batch)
            scores = self._prompt_logprobs.launch(hidden, batch)
            hidden = hidden.index_select(0, device.upload(last))
        else:
            hidden = self.forward(forward_batch, last)
        rows = batch.rows[samples]
        outputs = []
        state = self._input_batch.state.take(rows)
        if len(rows):
            logits = self.embed_and_head.logits(hidden, state["slot"])
            if logits is not None:
                sampled = self._sample(logits, state, forward_batch, result)
                tokens = sampled.tokens
                outputs = [device.download(tensor) for tensor in vars(sampled).values()]
            else:
                tokens = device.zeros(len(rows), dtype=torch.int64)
            self._last_sampled.index_copy_(0, device.upload(rows), self._collectives.broadcast(tokens))
        launched = device.record_event()

        def finish() -> pb.StepResult:
            device.wait_event(launched)
            if outputs:
                _report(result, state, *outputs)
            if scores:
                scores(result)
            return result

        return finish

    def accept(self, step: pb.StepRequest) -> ForwardBatch:
        """Applies the step's changes to the rows, and returns its sound entries."""
        if len(changes := self._input_batch.update(step)):
            self._backend.set_blocks(changes)
        for start in step.starts:
            valid = self._input_batch.state["valid"][start.row]
            self._prompt_logprobs.start(start, valid and start.scores)
            if valid and self.samples and start.HasField("rules"):
                self._logits_processors.start(start)
        return self._input_batch.check(step)

    def forward(self, forward_batch: ForwardBatch, output_indices: Ints | None = None, eager: bool = False) -> Tensor:
        """The hidden states of the tokens at `output_indices`, or of all."""
        x = self.embed_and_head.embed(self._feed(forward_batch), forward_batch.batch.lora_slots)
        if output_indices is None:
            output_indices = np.arange(len(x))
        return self._backend.run(x, forward_batch.batch, output_indices, eager)

    def _sample(
        self, logits: Tensor, state: NDArray[np.void], forward_batch: ForwardBatch, result: pb.StepResult
    ) -> SamplerOutput:
        lengths = (forward_batch.batch.start_positions + forward_batch.batch.query_lens)[forward_batch.samples]
        if not len(lines := state["has_processors"].nonzero()[0]):
            return self.sampler.sample(logits, state, lengths)
        rows = forward_batch.batch.rows[forward_batch.samples]

        def process_logits(own: Tensor, some: Ints) -> None:
            self._logits_processors.apply(own, rows[some], lengths[some])

        sampled = self.sampler.sample(logits, state, lengths, process_logits)
        result.failures.update(self._logits_processors.record(rows[lines], lengths[lines], lines, sampled.tokens))
        return sampled

    def _feed(self, forward_batch: ForwardBatch) -> Tensor:
        """The step's token ids on the device, with each row's last sampled token where the router left a gap."""
        rows = forward_batch.batch.rows.repeat(forward_batch.batch.query_lens)
        tokens, owners = self._device.upload(np.array([forward_batch.tokens, rows]))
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
