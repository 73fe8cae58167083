"""How grammars are tried in a process of their own, and passed on to the shard."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from lorafleet_router.admission import grammar_trial, grammars
from lorafleet_router.admission.grammars import GrammarCompiler
from lorafleet_router.errors import RequestError


class SlowShard:
    """Stands for the executor. It notes each grammar that it is given, and compiles only once `may_answer` is set."""

    def __init__(self, vocabulary_error=""):
        self.given = []
        self.called = asyncio.Event()
        self.may_answer = asyncio.Event()
        self._vocabulary_error = vocabulary_error

    async def load_vocabulary(self, vocabulary):
        return self._vocabulary_error

    def has_grammar(self, grammar):
        return self.may_answer.is_set() and grammar.lark in self.given

    async def prepare_grammar(self, grammar):
        self.given.append(grammar.lark)
        self.called.set()
        await self.may_answer.wait()
        return ""


async def start_compiler(shard):
    compiler = GrammarCompiler(shard)
    await compiler.start(Path(__file__), frozenset([2]))
    return compiler


def test_a_burst_with_one_grammar_is_one_call_to_the_shard_and_survives_its_first_request():
    async def run():
        shard = SlowShard()
        compiler = await start_compiler(shard)
        first, *others = [asyncio.create_task(compiler.prepare('start: "a"', "regex", "")) for _ in range(50)]
        await shard.called.wait()
        first.cancel()
        shard.may_answer.set()
        assert {grammar.lark for grammar in await asyncio.gather(*others)} == {'start: "a"'}
        await compiler.prepare('start: "a"', "regex", "")
        assert shard.given == ['start: "a"']

    asyncio.run(run())


def test_one_tenants_150_new_grammars_do_not_go_before_anothers_one(monkeypatch):
    tried = []

    async def run_trial(text):
        tried.append(text.decode())
        return ""

    async def run():
        shard = SlowShard()
        compiler = await start_compiler(shard)
        requests = [(str(number), "greedy") for number in range(150)] + [("one", "modest")]
        first_round = [asyncio.create_task(compiler.prepare(text, "json", tenant)) for text, tenant in requests]
        while len(tried) < len(requests):
            await asyncio.sleep(0)
        assert tried.index("one") <= grammars.TRIALS_AT_ONCE + 1
        late = asyncio.create_task(compiler.prepare("late", "json", "modest"))  # behind all that wait for the shard
        for _ in range(10):  # turns of the event loop, which take it through its trial
            await asyncio.sleep(0)
        shard.may_answer.set()
        await asyncio.gather(late, *first_round)
        assert shard.given.index("late") <= grammars.COMPILES_AT_ONCE + 1

    monkeypatch.setattr(grammars, "_trial_in_process", run_trial)
    asyncio.run(run())


def test_a_tokenizer_that_llguidance_cannot_use_refuses_only_grammars():
    async def run():
        compiler = await start_compiler(SlowShard(vocabulary_error="no decoder"))
        with pytest.raises(RequestError, match="cannot use this model's tokenizer: no decoder") as caught:
            await compiler.prepare('start: "a"', "regex", "")
        assert caught.value.status == 400

    asyncio.run(run())


def test_a_trial_runs_where_its_limits_cannot_be_set():
    command = ["sh", "-c", 'ulimit -t 9 && exec "$@"', "sh", sys.executable, "-P", grammar_trial.__file__]
    assert b"unclosed group" in subprocess.check_output(command, input=b"start: /(/")
