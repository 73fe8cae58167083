"""How grammars are tried in a process of their own, and passed on to the shard."""

import asyncio
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock, Mock

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission import grammar_trial
from lorafleet_router.admission.grammars import GrammarCompiler


def test_a_burst_with_one_grammar_is_one_call_to_the_shard_and_survives_its_first_request():
    async def run():
        called = asyncio.Event()
        answer = asyncio.Event()

        async def call(*_):
            called.set()
            await answer.wait()
            return pb.GrammarReply()

        executor = Mock(prepare_grammar=AsyncMock(side_effect=call))
        grammars = GrammarCompiler(executor, Path(__file__), frozenset([2]))
        first, *others = [asyncio.create_task(grammars.prepare('start: "a"', "regex")) for _ in range(50)]
        await called.wait()
        first.cancel()
        answer.set()
        assert {grammar.lark for grammar in await asyncio.gather(*others)} == {'start: "a"'}
        assert executor.prepare_grammar.call_count == 1
        await grammars.prepare('start: "a"', "regex")  # the shard may be a new one by now
        assert executor.prepare_grammar.call_count == 2

    asyncio.run(run())


def test_a_trial_runs_where_its_limits_cannot_be_set():
    command = ["sh", "-c", 'ulimit -t 9 && exec "$@"', "sh", sys.executable, "-P", grammar_trial.__file__]
    assert b"unclosed group" in subprocess.check_output(command, input=b"start: /(/")
