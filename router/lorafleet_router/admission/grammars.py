"""Admits grammars. A new one is tried in a process of its own, and only then compiled by the shard."""

import asyncio
import contextlib
import hashlib
import re
import sys
from collections import OrderedDict
from pathlib import Path

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission import grammar_trial
from lorafleet_router.errors import RequestError, ShardError, last_line
from lorafleet_router.executor.executor import Executor

MAX_GRAMMAR_LENGTH = 1 << 20  # characters
TRIALS_AT_ONCE = 4  # each is a process; see grammar_trial.py
COMPILES_AT_ONCE = 16  # each takes one of the shard's threads
REMEMBERED_TRIALS = 4096  # results in an LRU cache, so that a schema in regular use starts no process


class GrammarCompiler:
    """Checks and compiles the grammars of structured outputs and of required tool calls, for llguidance."""

    def __init__(self, executor: Executor, tokenizer_file: Path, end_tokens: frozenset[int]) -> None:
        self._executor = executor
        self._end_token = min(end_tokens, default=None)
        self._tokenizer_file = str(tokenizer_file) if tokenizer_file.exists() else None
        self._trials: OrderedDict[bytes, asyncio.Task[str]] = OrderedDict()  # by the grammar's hash
        self._compiles: dict[bytes, asyncio.Task[str]] = {}  # the calls to the shard that are under way, likewise
        self._trial_slots = asyncio.Semaphore(TRIALS_AT_ONCE)
        self._compile_slots = asyncio.Semaphore(COMPILES_AT_ONCE)

    async def prepare(self, lark: str, field: str) -> pb.Grammar:
        """Returns the grammar once the shard has compiled it. Errors blame `field`, which is where it came from."""
        grammar = pb.Grammar(lark=lark, tokenizer_file=self._tokenizer_file, end_token=self._end_token)
        if self._tokenizer_file is None or self._end_token is None:
            error = "the model has no tokenizer or no end token"
        elif len(lark) > MAX_GRAMMAR_LENGTH:
            error = f"its grammar has {len(lark):,} characters, over the limit of {MAX_GRAMMAR_LENGTH:,}"
        else:
            data = lark.encode()
            key = hashlib.sha256(data).digest()
            try:
                error = await self._trial_error(key, data) or await self._compile_error(key, grammar)
            except (ShardError, OSError) as failure:
                raise RequestError(503, f"{field} could not be compiled: {last_line(failure)}", field) from None
        if error:
            raise unenforceable(field, _explain(error))
        return grammar

    async def _trial_error(self, key: bytes, data: bytes) -> str:
        """What a trial found wrong, if anything. Requests with the same grammar share one trial."""
        trial = self._trials.pop(key, None)
        if trial is None or (trial.done() and trial.exception()):
            # The slot comes before the task, so that a request that leaves while it waits leaves no work behind.
            await self._trial_slots.acquire()
            trial = self._trials.pop(key, None) or asyncio.create_task(_run_trial(data))
            trial.add_done_callback(lambda _: self._trial_slots.release())
        self._trials[key] = trial
        if len(self._trials) > REMEMBERED_TRIALS:
            self._trials.popitem(last=False)
        return await asyncio.shield(trial)

    async def _compile_error(self, key: bytes, grammar: pb.Grammar) -> str:
        """What the shard found wrong, if anything. Requests that come together share one call.

        No result is remembered, since the shard may forget a grammar, or be replaced.
        """

        async def call() -> str:
            try:
                async with self._compile_slots:
                    return (await self._executor.prepare_grammar(grammar)).error
            finally:
                del self._compiles[key]

        if key not in self._compiles:
            self._compiles[key] = asyncio.create_task(call())
        return await asyncio.shield(self._compiles[key])


def unenforceable(field: str, reason: str) -> RequestError:
    return RequestError(400, f"{field} cannot be enforced: {reason}", field, "invalid_grammar")


async def _run_trial(lark: bytes) -> str:
    """Returns what is wrong with the grammar, or an empty string."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", grammar_trial.__file__, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        verdict, errors = await process.communicate(lark)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode == 1:  # a Python exception, which is not the grammar's fault
        raise OSError(errors.decode(errors="replace"))
    if process.returncode:  # killed by a signal, at one of its limits
        return f"it is nested too deeply, or takes over {grammar_trial.CPU_SECONDS} s or 2 GiB to compile"
    return verdict.decode(errors="replace")


def _explain(error: str) -> str:
    """Drops what llguidance quotes of the Lark grammar, since the user wrote a schema or a pattern, and not that."""
    if error.startswith("NoExtension"):
        return "no text would match it"
    without_quotes = re.sub(r"(?s)^at \S+: |\n +\d+ \| .*", "", error)  # a position, and then numbered lines
    return " ".join(without_quotes.split())[:500]
