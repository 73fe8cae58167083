"""Turns a request into a sequence, or refuses it with the field, the value and the limit. Nothing is clamped."""

import asyncio
import contextlib
import random
from array import array
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

from lorafleet_proto import MAX_TOP_LOGPROBS
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.catalog import Catalog
from lorafleet_router.errors import RequestError
from lorafleet_router.generation import Generation
from lorafleet_router.request import Blend, Chat, Request
from lorafleet_router.scheduler.sequence import BASE, Adapter, Sequence
from lorafleet_router.settings import Settings
from lorafleet_router.supervisor import Supervisor
from lorafleet_router.tenants import OPERATOR, Tenant
from lorafleet_router.text import template
from lorafleet_router.text.conventions import Conventions
from lorafleet_router.text.tokenizer import Tokenizer

MAX_TEMPERATURE = 1e6
MAX_STOPS, MAX_STOP_LENGTH = 32, 1024
MAX_MESSAGES = 10_000
MAX_NAME_LENGTH, MAX_BLENDED = 1024, 8
TOKENIZING_THREADS = 4


class Admission:
    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        catalog: Catalog,
        tokenizer: Tokenizer,
        base: Conventions,
        descriptors: int,
    ) -> None:
        """`descriptors` is how many requests the open-file limit leaves room for."""
        self.open_requests = 0
        self.draining = False
        self._settings, self._supervisor, self._catalog = settings, supervisor, catalog
        self._tokenizer, self.base, self._descriptors = tokenizer, base, descriptors
        self._threads = ThreadPoolExecutor(TOKENIZING_THREADS, "tokenize")
        self._ids, self._open_by_tenant = count(), Counter[str]()

    @contextlib.asynccontextmanager
    async def admit(self, request: Request, tenant: Tenant = OPERATOR) -> AsyncIterator[Generation]:
        """However the block ends, the request's work stops and all that it held is returned."""
        _check_values(request)
        async with contextlib.AsyncExitStack() as held:
            adapter, conventions = BASE, self.base
            async with self._open(tenant, held) as deadline:
                if request.model and request.model != self._settings.base_name:
                    named = await held.enter_async_context(self._catalog.use(request.model, tenant))
                    adapter, conventions = named.version.adapter, named.conventions
                engine, loop = self._supervisor.engine, asyncio.get_running_loop()
                tokens, tokenizer = await loop.run_in_executor(self._threads, self._tokenize, request, conventions)
            sequence = self._sequence(request, tokens, adapter, conventions)
            sequence.tenant, sequence.weight = tenant.name, tenant.weight
            mailbox = engine.submit(sequence, every_token=request.stream or bool(request.stop))
            cancel = partial(engine.cancel, sequence.id)
            held.callback(cancel)
            held.callback(loop.call_at(deadline, self._expire, sequence).cancel)
            generation = Generation(request, sequence, mailbox, tokenizer, cancel, adapter.digest)
            del request  # its prompt takes ten times the memory of the sequence's
            yield generation

    async def conventions(self, model: str, tenant: Tenant) -> Conventions:
        """This may fetch the adapter, so it counts as a request."""
        if model == self._settings.base_name:
            return self.base
        async with contextlib.AsyncExitStack() as held, self._open(tenant, held):
            named = await held.enter_async_context(self._catalog.use(model, tenant))
        return named.conventions

    @contextlib.asynccontextmanager
    async def _open(self, tenant: Tenant, held: contextlib.AsyncExitStack) -> AsyncIterator[float]:
        """Counts a request until `held` ends. The block must end by the queue's deadline, which it is given."""

        def count(change: int) -> None:
            self.open_requests += change
            self._open_by_tenant[tenant.name] += change

        self._check_room(tenant)
        count(1)
        held.callback(count, -1)
        try:
            async with asyncio.timeout_at(deadline := asyncio.get_running_loop().time() + self._settings.queue_timeout):
                yield deadline
        except TimeoutError:
            raise self._waited_too_long() from None

    def _check_room(self, tenant: Tenant) -> None:
        if reason := "the server is shutting down" if self.draining else self._supervisor.dead:
            raise RequestError(503, reason)
        if self._open_by_tenant[tenant.name] == tenant.max_concurrent_requests:
            raise RequestError(
                429, f"this key may have {tenant.max_concurrent_requests:,} requests open, and has as many"
            )
        if self.open_requests >= self._settings.max_concurrent_requests:
            limit = "--max-concurrent-requests"
        elif self.open_requests >= self._descriptors:
            limit = "the open-file limit (ulimit -n)"
        else:
            return
        raise RequestError(429, f"{self.open_requests:,} requests are open, which is all that {limit} allows")

    def _tokenize(self, request: Request, conventions: Conventions) -> tuple["array[int]", Tokenizer]:
        tokenizer = self._tokenizer.with_tokens(conventions.added_tokens)
        prompt, budget = request.prompt, self._supervisor.budget
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat):  # the template writes the special tokens, so the tokenizer must not add them again
            ids = tokenizer.encode(_render(prompt, conventions), False, budget.max_input)
        else:
            ids = tokenizer.encode(prompt, True, budget.max_input) if isinstance(prompt, str) else prompt
        if ids is None or len(ids) > budget.max_input:
            length = "too many" if ids is None else f"{len(ids):,}"
            cure = _cure(
                "--max-input-length" if budget.max_input == self._settings.max_input_length else budget.context_flag
            )
            message = f"prompt has {length} tokens, over the limit of {budget.max_input:,}; shorten it{cure}"
            raise RequestError(400, message, field, "context_length_exceeded")
        if not ids:
            raise RequestError(400, "prompt has no tokens", field)
        vocab = conventions.vocab
        for extreme in (min(ids), max(ids)):
            if not 0 <= extreme < vocab:
                raise RequestError(400, f"prompt has token id {extreme}, outside the vocabulary of {vocab:,}", field)
        return array("i", ids), tokenizer

    def _sequence(self, request: Request, tokens: "array[int]", adapter: Adapter, conventions: Conventions) -> Sequence:
        """No await lies between these checks and the scheduler, so a restart cannot outdate them."""
        if self._supervisor.dead:
            raise RequestError(503, self._supervisor.dead)
        capacity = self._supervisor.engine.scheduler.capacity
        new = request.max_tokens or max(1, capacity.context - len(tokens))
        if len(tokens) + new > capacity.context:
            message = (
                f"prompt has {len(tokens):,} tokens and {request.length_field} is {new:,}, "
                f"together {len(tokens) + new:,}, over the limit of {capacity.context:,}; "
                f"ask for less{_cure(self._supervisor.budget.context_flag)}"
            )
            raise RequestError(400, message, request.length_field, "context_length_exceeded")
        if adapter.pages > capacity.pages:
            message = f"the adapter takes {adapter.pages:,} pages, and the pool has {capacity.pages:,}"
            raise RequestError(400, f"{message}; raise --adapter-memory-fraction", "model")
        sampling = pb.Sampling(
            temperature=request.temperature,
            top_k=request.top_k if 0 < request.top_k < conventions.vocab else 0,
            top_p=request.top_p,
            min_p=request.min_p,
            seed=random.getrandbits(64) if request.seed is None else request.seed % 2**64,
            logprobs=request.logprobs is not None,
            top_logprobs=request.logprobs,
        )
        end_tokens = frozenset() if request.ignore_eos else conventions.end_tokens
        start = (
            _last_occurrence(conventions.invocation, tokens)
            if conventions.invocation and not request.always_adapted
            else 0
        )
        if start < 0:  # activated LoRA that is never invoked is the base
            adapter, start = BASE, 0
        return Sequence(next(self._ids), adapter, tokens, len(tokens) + new, sampling, end_tokens, start)

    def _expire(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:  # it has never been admitted
            self._supervisor.engine.cancel(sequence.id, self._waited_too_long())

    def _waited_too_long(self) -> RequestError:
        return RequestError(
            429, f"the request did not start within {self._settings.queue_timeout:g} s (--queue-timeout)"
        )


def _check_values(request: Request) -> None:
    length = request.max_tokens
    messages = len(request.prompt.messages) if isinstance(request.prompt, Chat) else 1
    for name, value, valid, expected in (
        (request.length_field, length, length is None or 1 <= length < 2**63, "at least 1, and within the context"),
        ("temperature", request.temperature, 0 <= request.temperature <= MAX_TEMPERATURE, "from 0 to 1,000,000"),
        ("top_p", request.top_p, 0 < request.top_p <= 1, "above 0 and at most 1"),
        ("min_p", request.min_p, 0 <= request.min_p <= 1, "from 0 to 1"),
        ("top_k", request.top_k, request.top_k >= -1, "at least 1, or 0 or -1 for no limit"),
        ("seed", request.seed, -(2**63) <= (request.seed or 0) < 2**64, "a 64-bit integer"),
    ):
        if not valid:
            raise RequestError(400, f"{name} is {value}, but must be {expected}", name)
    names = request.model.names if isinstance(request.model, Blend) else (request.model or "",)
    alternatives = "top_logprobs" if isinstance(request.prompt, Chat) else "logprobs"
    for name, what, amount, least, most in (
        (alternatives, "alternatives", request.logprobs or 0, 0, MAX_TOP_LOGPROBS),
        ("messages", "messages", messages, 1, MAX_MESSAGES),
        ("model", "adapters", len(names), 1, MAX_BLENDED),
        ("model", "characters", max(map(len, names), default=0), 0, MAX_NAME_LENGTH),
        ("stop", "strings", len(request.stop), 0, MAX_STOPS),
        *(("stop", "characters in a string", len(stop), 1, MAX_STOP_LENGTH) for stop in request.stop[:MAX_STOPS]),
    ):
        if not least <= amount <= most:
            raise RequestError(400, f"{name} has {amount:,} {what}, but must have from {least} to {most:,}", name)


def _render(chat: Chat, conventions: Conventions) -> str:
    if not conventions.template:
        message = "this model has no chat template; use /v1/completions, or put a chat_template.jinja in its folder"
        raise RequestError(400, message, "messages")
    try:
        return template.render(conventions.template, chat.messages, conventions.special_tokens).encode().decode()
    except Exception as error:  # a template is a program, and can raise anything
        raise RequestError(400, f"the chat template failed: {error!r}"[:1000], "messages") from None


def _last_occurrence(wanted: tuple[int, ...], tokens: "array[int]") -> int:
    """-1 if there is none. A match of the bytes counts only where a token begins."""
    pattern, data = array("i", wanted).tobytes(), tokens.tobytes()
    at = data.rfind(pattern)
    while at > 0 and at % tokens.itemsize:
        at = data.rfind(pattern, 0, at + len(pattern) - 1)
    return at // tokens.itemsize


def _cure(flag: str | None) -> str:
    return f" or raise {flag}" if flag else ", as that is all of the model's context"
