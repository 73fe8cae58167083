"""Whose prompts the tokenizer threads take next."""

import asyncio
import threading
from array import array
from types import SimpleNamespace

from lorafleet_router.admission.chat_renderer import ChatRenderer
from lorafleet_router.admission.encoder import PromptEncoder
from lorafleet_router.admission.tokenizer_threads import SHORT_JOB_SIZE, TokenizerThreads
from lorafleet_router.request import Request, Tenant
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.tokenizer import Tokenizer

LONG = SHORT_JOB_SIZE + 1


def test_long_jobs_leave_a_thread_to_short_ones_even_if_their_clients_leave():
    async def main():
        threads = TokenizerThreads()
        released = threading.Event()
        try:
            for _ in range(3):
                jobs = [asyncio.create_task(threads.run(released.wait, size=LONG, tenant="a")) for _ in range(8)]
                await asyncio.sleep(0)
                assert await asyncio.wait_for(threads.run(lambda: "short", size=1, tenant="a"), 30) == "short"
                await asyncio.wait_for(threads.probe(int), 30)
                for job in jobs:
                    job.cancel()
                await asyncio.wait(jobs)
            probe = asyncio.create_task(threads.probe_long_jobs())
            await threads.probe(int)
            assert not probe.done()
        finally:
            released.set()
        await asyncio.wait_for(probe, 30)

    asyncio.run(main())


def test_a_tenants_many_long_prompts_do_not_go_before_another_tenants_one():
    order = []

    class Watched(Tokenizer):
        def encode(self, text, *arguments):
            order.append(text[0])
            return super().encode(text, *arguments)

    encoder = PromptEncoder(
        settings=None,
        executor=SimpleNamespace(budget=SimpleNamespace(max_input=LONG)),
        tokenizer=Watched.of_numbers(9),
        renderer=ChatRenderer(),
        threads=TokenizerThreads(),
    )
    config = ChatConfig(template=None, special_tokens={}, end_tokens=frozenset(), vocab=9)

    def encode(tenant, prompts):
        return encoder.encode(Request(model=None, prompts=(tenant.ljust(LONG),) * prompts), config, Tenant(tenant))

    async def main():
        return await asyncio.gather(*[encode("1", 8) for _ in range(32)], encode("2", 1))

    *many, one = asyncio.run(main())
    assert one.prompts == [array("i", [2])]
    assert all(encoded.prompts == [array("i", [1])] * 8 for encoded in many)
    assert order.index("2") < 16
