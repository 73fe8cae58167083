"""Admits grammars. A new one is tried in a process of its own, and only then compiled by the shard."""

import asyncio
import contextlib
import hashlib
import logging
import re
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from cachetools import LRUCache

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission import grammar_trial
from lorafleet_router.errors import RequestError, ShardError, last_line
from lorafleet_router.executor.executor import Executor
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.fair_semaphore import FairSemaphore, outlast_caller
from lorafleet_router.scheduler.sequence import Grammar, Sequence

log = logging.getLogger(__name__)
TRIALS_AT_ONCE = 4  # each is a process; see grammar_trial.py
TRIAL_SECONDS = 60  # on the clock, for a process that is frozen, and so never reaches its limit of CPU time
COMPILES_AT_ONCE = 16  # each takes one of the shard's threads
REMEMBERED_TRIALS = 4096  # the latest results, so that a schema in regular use starts no process


class GrammarCompiler:
    """Checks and compiles the grammars of structured outputs and of required tool calls, for llguidance."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._unavailable = "the model has no tokenizer or no end token"  # why no grammar can be compiled, if so
        self._verdicts = LRUCache[bytes, str](REMEMBERED_TRIALS)  # by the grammar's key, what its trial found wrong
        self._trial_failed = False  # the latest trial gave no verdict
        self._tried_at_last_probe: set[bytes] = set()
        self._trials = _FairJobs(TRIALS_AT_ONCE, self._try)
        self._compiles = _FairJobs(COMPILES_AT_ONCE, self._compile)

    async def start(self, tokenizer_file: Path, end_tokens: frozenset[int]) -> None:
        """Has the shard build its vocabulary. A model that cannot have grammars still serves other requests."""
        if not tokenizer_file.exists() or not end_tokens:
            return
        vocabulary = pb.Vocabulary(tokenizer_file=str(tokenizer_file), end_token=min(end_tokens))
        try:
            error = await self._executor.load_vocabulary(vocabulary)
        except ShardError as failure:
            error = last_line(failure)
        self._unavailable = f"llguidance cannot use this model's tokenizer: {error}" if error else ""
        if error:
            log.warning("Structured output is off, since %s", self._unavailable)

    async def prepare(self, lark: str, field: str, tenant: str) -> Grammar:
        """Returns the grammar once the shard has compiled it. Errors blame `field`, which is where it came from."""
        if self._unavailable:
            raise unenforceable(field, self._unavailable)
        grammar = Grammar(key=hashlib.sha256(lark.encode()).digest(), lark=lark)
        if self._executor.has_grammar(grammar):
            return grammar
        try:
            error = self._verdicts.get(grammar.key)
            if error is None:
                error = await self._trials.run(grammar, tenant)
            error = error or await self._compiles.run(grammar, tenant)
        except (ShardError, OSError) as failure:
            raise RequestError(503, f"{field} could not be compiled: {last_line(failure)}", field) from None
        if error:
            raise unenforceable(field, _explain(error))
        return grammar

    async def restore_missing(self, step_loop: StepLoop) -> None:
        """Compiles grammars again that the shard lost while their sequences were open. It runs until cancelled."""

        async def restore(sequence: Sequence) -> None:
            assert sequence.grammar
            try:
                error = await self._compiles.run(sequence.grammar, sequence.tenant)
            except (ShardError, RequestError) as failure:
                error = last_line(failure)
            step_loop.receive_grammar(sequence.grammar, error)

        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(restore(await step_loop.missing_grammars.get()))

    async def probe(self) -> None:
        """Raises OSError if trials cannot run. That takes a process, so it is tried only after a sign of trouble."""
        is_slow = not self._tried_at_last_probe.isdisjoint(self._trials.running)
        self._tried_at_last_probe = set(self._trials.running)
        if is_slow or self._trial_failed:
            await self._run_trial('start: "a"')

    async def _run_trial(self, lark: str) -> str:
        try:
            verdict = await _trial_in_process(lark.encode())
        except OSError:
            self._trial_failed = True
            raise
        self._trial_failed = False
        return verdict

    async def _try(self, grammar: Grammar) -> str:
        if grammar.key not in self._verdicts:  # another request's trial may have ended while this one waited
            self._verdicts[grammar.key] = await self._run_trial(grammar.lark)
        return self._verdicts[grammar.key]

    async def _compile(self, grammar: Grammar) -> str:
        if self._executor.has_grammar(grammar):
            return ""
        return await self._executor.prepare_grammar(grammar)


class _FairJobs:
    """Runs a job on a few grammars at once. Tenants take turns, and requests with the same grammar share one run."""

    def __init__(self, at_once: int, job: Callable[[Grammar], Awaitable[str]]) -> None:
        self._slots = FairSemaphore(at_once)
        self._job = job
        self.running: dict[bytes, asyncio.Task[str]] = {}  # by the grammar's key

    async def run(self, grammar: Grammar, tenant: str) -> str:
        """Returns what the job found wrong, if anything."""
        if grammar.key not in self.running:
            # The slot comes before the task, so that a request that leaves while it waits leaves no work behind.
            await self._slots.acquire(tenant)
            if grammar.key in self.running:
                self._slots.release()
            else:
                self.running[grammar.key] = asyncio.create_task(self._run_in_slot(grammar))
        return await outlast_caller(self.running[grammar.key])

    async def _run_in_slot(self, grammar: Grammar) -> str:
        try:
            return await self._job(grammar)
        finally:
            del self.running[grammar.key]
            self._slots.release()


def unenforceable(field: str, reason: str) -> RequestError:
    return RequestError(400, f"{field} cannot be enforced: {reason}", field, "invalid_grammar")


async def _trial_in_process(lark: bytes) -> str:
    """Returns what is wrong with the grammar, or an empty string."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", grammar_trial.__file__, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        verdict, errors = await asyncio.wait_for(process.communicate(lark), TRIAL_SECONDS)
    except TimeoutError:
        raise OSError(f"its trial gave no answer in {TRIAL_SECONDS} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode == 1:  # a Python exception, which is not the grammar's fault
        raise OSError(errors.decode(errors="replace") or "its trial exited with status 1")
    if process.returncode:  # killed by a signal, at one of its limits
        return f"it is nested too deeply, or takes over {grammar_trial.CPU_SECONDS} s or 2 GiB to compile"
    return verdict.decode(errors="replace")


def _explain(error: str) -> str:
    """Drops what llguidance quotes of the Lark grammar, since the user wrote a schema or a pattern, and not that."""
    if error.startswith("NoExtension"):
        return "no text would match it"
    without_quotes = re.sub(r"(?s)^at \S+: |\n +\d+ \| .*", "", error)  # a position, and then numbered lines
    return " ".join(without_quotes.split())[:500]
