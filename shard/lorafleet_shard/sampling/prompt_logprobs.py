"""The logprobs of prompts, for the rows that ask for them."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.models.embed_and_head import EmbedAndHead
from lorafleet_shard.platform.device import Device
from lorafleet_shard.sampling.sampler import Sampler
from lorafleet_shard.segments import Ints


class PromptLogprobs:
    """Scores each chunk of a prompt in the step that prefills it."""

    def __init__(self, embed_and_head: EmbedAndHead, sampler: Sampler, rows: int, device: Device) -> None:
        self._embed_and_head = embed_and_head
        self._sampler = sampler
        self._at_once = rows
        self._device = device
        self._prompts: dict[int, tuple[int, int, Ints]] = {}  # by row: sequence, alternatives and tokens

    @property
    def pending(self) -> bool:
        return bool(self._prompts)

    def start(self, start: pb.Start, scores: bool) -> None:
        self._prompts.pop(start.row, None)
        if scores:
            self._prompts[start.row] = start.sequence, start.sampling.top_logprobs, np.array(start.tokens, np.int64)

    def launch(self, hidden: Tensor, batch: BatchMetadata) -> Callable[[pb.StepResult], None]:
        """The function returned adds the scores to a result, once the device has done this step."""
        parts = []
        for entry in np.flatnonzero(np.isin(batch.rows, list(self._prompts))).tolist():
            row, start, count, first = (
                int(x[entry]) for x in (batch.rows, batch.start_positions, batch.query_lens, batch.query_start_loc)
            )
            sequence, width, prompt = self._prompts[row]
            if start + count >= len(prompt):
                del self._prompts[row]
            following = prompt[start + 1 : start + count + 1]
            for at in range(0, len(following), self._at_once):  # there is room for the logits of a full batch
                tokens = following[at : at + self._at_once]
                some = slice(first + at, first + at + len(tokens))
                logits = self._embed_and_head.logits(hidden[some], batch.lora_slots[some])
                if logits is None:  # the first shard has them
                    continue
                scored = self._sampler.score(logits, self._device.upload(tokens), np.ones(len(tokens), np.bool_), width)
                parts.append((sequence, [self._device.download(tensor) for tensor in scored]))
                del logits

        def report(result: pb.StepResult) -> None:
            for sequence, (logprobs, top_tokens, top_logprobs) in parts:
                scores = result.scores[sequence]
                scores.logprobs.extend(logprobs.tolist())
                scores.top.tokens.extend(top_tokens.flatten().tolist())
                scores.top.logprobs.extend(top_logprobs.flatten().tolist())

        return report
