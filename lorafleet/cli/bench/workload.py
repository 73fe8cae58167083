"""Makes a benchmark's requests: when each arrives, which adapter it names, and its prompt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import Any, Literal

import msgspec

from lorafleet.cli.bench.dataset import Sample

DEFAULT_OUTPUT_TOKENS = 128


@dataclass(frozen=True)
class BenchRequest:
    """An HTTP request that is encoded before the run, so that encoding it is not measured."""

    due: float | None  # seconds after the start, or None for as soon as the limit on concurrency allows
    route: str
    body: bytes


@dataclass(frozen=True)
class Workload:
    """The traffic of one run. The fields are the flags of `lorafleet bench`, but for `samples`."""

    requests: int
    concurrency: int
    prompt_tokens: int = 512
    output_tokens: int | None = None
    vocab: int = 10_000
    rate: float | None = None
    choice: Literal["uniform", "zipf", "turns"] = "turns"
    zipf_exponent: float = 1
    samples: Sequence[Sample] = ()  # from --dataset; with none, prompts are random token ids
    chat: bool = False
    seed: int = 0
    temperature: float = 0
    top_p: float = 1

    def make_requests(self, models: Sequence[str]) -> list[BenchRequest]:
        """No two runs share a prompt, or the second would be answered from the server's prefix cache.

        So random prompts are not seeded, and a dataset's prompts all begin with a number that is the run's own.
        """
        # The order of these draws is part of what a seed stands for.
        seeded = random.Random(self.seed)
        samples = self._choose_samples(seeded)
        names = self._choose_models(models, seeded)
        arrivals = self._arrivals(seeded)
        return [self._request(due, name, sample) for due, name, sample in zip(arrivals, names, samples, strict=True)]

    def _choose_samples(self, seeded: random.Random) -> Sequence[Sample | None]:
        if not self.samples:
            return [None] * self.requests
        run_number = random.randrange(10**5, 10**6)
        chosen = seeded.sample(self.samples, min(self.requests, len(self.samples)))
        numbered = [Sample(f"{run_number}. {prompt}", output_tokens) for prompt, output_tokens in chosen]
        return list(islice(cycle(numbered), self.requests))

    def _choose_models(self, models: Sequence[str], seeded: random.Random) -> list[str]:
        if self.choice == "turns":  # round robin
            return list(islice(cycle(models), self.requests))
        weights = [n**-self.zipf_exponent for n in range(1, len(models) + 1)] if self.choice == "zipf" else None
        return seeded.choices(models, weights, k=self.requests)

    def _arrivals(self, seeded: random.Random) -> Sequence[float | None]:
        """With a rate, a Poisson process: the gaps between arrivals are exponentially distributed."""
        if not self.rate:
            return [None] * self.requests
        gaps = [seeded.expovariate(self.rate) for _ in range(self.requests - 1)]
        return list(accumulate(gaps, initial=0.0))

    def _request(self, due: float | None, model: str, sample: Sample | None) -> BenchRequest:
        prompt: str | list[int]
        if sample:
            prompt, output_tokens = sample
        else:
            prompt = random.choices(range(self.vocab), k=self.prompt_tokens)
            output_tokens = DEFAULT_OUTPUT_TOKENS
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": self.output_tokens or output_tokens,
            "temperature": self.temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.temperature:
            body["top_p"] = self.top_p  # even if it is 1, since a server may have another default
        if self.chat:
            route = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            route = "/v1/completions"
            body["prompt"] = prompt
        return BenchRequest(due=due, route=route, body=msgspec.json.encode(body))
