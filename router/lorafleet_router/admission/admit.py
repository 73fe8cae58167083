"""Lets a request in, or refuses it with the field, the value and the limit. Nothing is clamped."""

import asyncio
import contextlib
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TypeVar

from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.admission import limits, sequences
from lorafleet_router.admission.grammars import GrammarCompiler, unenforceable
from lorafleet_router.config import Settings
from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.errors import RequestError
from lorafleet_router.executor.step_loop import Period
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.request import OPERATOR, Blend, Prompt, Request, Tenant
from lorafleet_router.scheduler.sequence import BASE, Adapter, Sequence
from lorafleet_router.telemetry.report import Report
from lorafleet_router.text import lark, prompts
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.tokenizer import Tokenizer

TOKENIZING_THREADS = 4
MAX_ECHOED_LOGPROBS = 1 << 18  # the event loop writes them out
T = TypeVar("T")


class Admission:
    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        catalog: AdapterRegistry,
        tokenizer: Tokenizer,
        base: ChatConfig,
        grammars: GrammarCompiler,
        descriptors: int,
    ) -> None:
        """`descriptors` is how many requests the open-file limit leaves room for."""
        self.open_requests = 0  # one with several choices counts once for each that is unfinished
        self.draining = False
        self._settings = settings
        self._supervisor = supervisor
        self._catalog = catalog
        self._tokenizer = tokenizer
        self.base = base
        self._grammars = grammars
        self._descriptors = descriptors
        self._threads = ThreadPoolExecutor(TOKENIZING_THREADS, "tokenize")
        self._ids = count()
        self._open_by_tenant = Counter[str]()

    @contextlib.asynccontextmanager
    async def admit(self, request: Request, tenant: Tenant, report: Report) -> AsyncIterator[OutputProcessor]:
        """However the block ends, the request's work stops and all that it held is returned."""
        report.tenant, report.model = tenant, request.model
        limits.check(request)
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as held:
            one_less = self._count(tenant, len(request.prompts) * request.params.n, held)
            async with self._in_time() as deadline:
                adapter, chat_config, report.read = await self._model(request.model, tenant, held)
                tokens, tokenizer, text = await loop.run_in_executor(self._threads, self._read, request, chat_config)
                grammar = await self._grammars.prepare(text, _grammar_field(request)) if text else None
            # No await lies between these checks and the scheduler, so a restart cannot outdate them.
            engine = self._supervisor.engine
            room = [self._room(request, len(ids), adapter) for ids in tokens]
            groups = [
                sequences.make_sequence_group(
                    request=request,
                    prompt=ids,
                    max_new_tokens=new,
                    adapter=adapter,
                    chat_config=chat_config,
                    grammar=grammar,
                    tenant=tenant,
                    ids=self._ids,
                )
                for ids, new in zip(tokens, room, strict=True)
            ]
            queue = engine.submit(groups, request.stream or bool(request.params.stop), report.began)
            for group in groups:
                for sequence in group:
                    held.callback(engine.cancel, sequence.id)
            held.callback(loop.call_at(deadline, self._expire, groups).cancel)

            def end(sequence_id: int) -> None:
                engine.cancel(sequence_id)
                one_less()

            report.generation = generation = OutputProcessor(request, groups, queue, tokenizer, end, adapter.digest)
            del request, tokens  # a prompt's text or list takes ten times the memory of the sequence's
            yield generation

    async def with_tokenizer(self, request: Request, tenant: Tenant, work: Callable[[ChatConfig, Tokenizer], T]) -> T:
        """Does the work off the event loop. This may fetch the adapter, so it counts as a request."""
        limits.check(request)
        async with contextlib.AsyncExitStack() as held, self._in_time():
            self._count(tenant, 1, held)
            _, chat_config, _ = await self._model(request.model, tenant, held)
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, lambda: work(chat_config, self._tokenizer.with_tokens(chat_config.added_tokens))
            )

    async def chat_config(self, model: str, tenant: Tenant) -> ChatConfig:
        if model == self._settings.base_name and not self._settings.default_adapter:
            return self.base
        async with contextlib.AsyncExitStack() as held, self._in_time():
            self._count(tenant, 1, held)
            return (await self._model(model, tenant, held))[1]

    async def _model(
        self, model: str | Blend | None, tenant: Tenant, held: contextlib.AsyncExitStack
    ) -> tuple[Adapter, ChatConfig, Period]:
        if not model or model == self._settings.base_name:
            if not self._settings.default_adapter:
                return BASE, self.base, (0, 0)
            model, tenant = self._settings.default_adapter, OPERATOR  # like the base, it is everyone's
        named = await held.enter_async_context(self._catalog.use(model, tenant))
        return named.version.adapter, named.chat_config, named.read

    @contextlib.asynccontextmanager
    async def _in_time(self) -> AsyncIterator[float]:
        """The block must end by the queue's deadline, which it is given."""
        try:
            async with asyncio.timeout_at(deadline := asyncio.get_running_loop().time() + self._settings.queue_timeout):
                yield deadline
        except TimeoutError:
            raise self._waited_too_long() from None

    def _count(self, tenant: Tenant, choices: int, held: contextlib.AsyncExitStack) -> Callable[[], None]:
        """Counts a request's choices. The function returned takes one off; the last stays until `held` ends."""
        counted = 0

        def set_to(number: int) -> None:
            nonlocal counted
            self.open_requests += number - counted
            self._open_by_tenant[tenant.name] += number - counted
            counted = number

        self._check_room(tenant, choices)
        set_to(choices)
        held.callback(set_to, 0)
        return lambda: set_to(max(1, counted - 1))

    def _check_room(self, tenant: Tenant, choices: int) -> None:
        if reason := "the server is shutting down" if self.draining else self._supervisor.dead:
            raise RequestError(503, reason)
        for used, most, limit in (
            (self._open_by_tenant[tenant.name], tenant.max_concurrent_requests, "this key"),
            (self.open_requests, self._settings.max_concurrent_requests, "--max-concurrent-requests"),
            (self.open_requests, self._descriptors, "the open-file limit (ulimit -n)"),
        ):
            if most and choices > most:
                raise RequestError(400, f"the request has {choices:,} choices, and {limit} allows {most:,}", "n")
            if most and used + choices > most:
                raise RequestError(429, f"{used:,} requests are open, and {limit} allows {most:,}")

    def _read(self, request: Request, chat_config: ChatConfig) -> tuple[list["array[int]"], Tokenizer, str | None]:
        """Each prompt's tokens, their tokenizer, and the grammar."""
        tokenizer = self._tokenizer.with_tokens(chat_config.added_tokens)
        limits.check_tokens("logit_bias", list(request.params.logit_bias), chat_config.vocab)
        limits.check_tokens("stop_token_ids", list(request.params.stop_token_ids), chat_config.vocab)
        tokens = [self._tokenize(request, prompt, chat_config, tokenizer) for prompt in request.prompts]
        echoed = request.params.echo and request.params.n * sum(map(len, tokens)) * (1 + (request.params.logprobs or 0))
        if echoed > MAX_ECHOED_LOGPROBS:
            name = request.wire_name("echo")
            message = f"{name} would give {echoed:,} tokens and alternatives, over the limit of {MAX_ECHOED_LOGPROBS:,}"
            raise RequestError(400, message, name)
        template = prompts.chat_template(request, chat_config)
        try:
            return tokens, tokenizer, lark.grammar(request.params.constraint, request.tools, template, tokenizer)
        except ValueError as error:
            raise unenforceable(_grammar_field(request), str(error)) from None

    def _tokenize(
        self, request: Request, prompt: Prompt, chat_config: ChatConfig, tokenizer: Tokenizer
    ) -> "array[int]":
        budget = self._supervisor.budget
        field = request.wire_name("prompt")
        ids = prompts.encode(request, prompt, chat_config, tokenizer, budget.max_input)
        if ids is None or len(ids) > budget.max_input:
            length = "too many" if ids is None else f"{len(ids):,}"
            cure = _cure(
                "--max-input-length" if budget.max_input == self._settings.max_input_length else budget.context_flag
            )
            message = f"prompt has {length} tokens, over the limit of {budget.max_input:,}; shorten it{cure}"
            raise RequestError(400, message, field, "context_length_exceeded")
        if not ids:
            raise RequestError(400, "prompt has no tokens", field)
        limits.check_tokens(field, ids, chat_config.vocab)
        return array("i", ids)

    def _room(self, request: Request, prompt: int, adapter: Adapter) -> int:
        """How many tokens may follow a prompt of this length. Even max_tokens of 0 takes one."""
        if self._supervisor.dead:
            raise RequestError(503, self._supervisor.dead)
        capacity = self._supervisor.engine.scheduler.capacity
        field = request.wire_name("max_tokens")
        new = max(1, capacity.context - prompt if request.params.max_tokens is None else request.params.max_tokens)
        if prompt + new > capacity.context:
            message = (
                f"prompt has {prompt:,} tokens and {field} is {new:,}, "
                f"together {prompt + new:,}, over the limit of {capacity.context:,}; "
                f"ask for less{_cure(self._supervisor.budget.context_flag)}"
            )
            raise RequestError(400, message, field, "context_length_exceeded")
        if adapter.pages > capacity.pages:
            message = f"the adapter takes {adapter.pages:,} pages, and the pool has {capacity.pages:,}"
            raise RequestError(400, f"{message}; raise --adapter-memory-fraction", "model")
        return new

    def _expire(self, groups: list[list[Sequence]]) -> None:
        if all(group[0].cached_tokens is None for group in groups):  # none has ever been admitted
            self._supervisor.engine.cancel(groups[0][0].id, self._waited_too_long())

    def _waited_too_long(self) -> RequestError:
        message = f"the request did not start within {self._settings.queue_timeout:g} s (--queue-timeout)"
        return RequestError(429, message, code="queue_timeout")


def _grammar_field(request: Request) -> str:
    return "tools" if request.tools and request.tools.choice == "required" else request.wire_name("constraint")


def _cure(flag: str | None) -> str:
    return f" or raise {flag}" if flag else ", as that is all of the model's context"
