"""A background task that dies is noticed, and one that ends or is stopped on purpose is not taken for a failure."""

import asyncio

import pytest

from lorafleet_router import server
from lorafleet_router.api.http.listener import Listener
from lorafleet_router.config import Settings
from lorafleet_router.engine import Launcher
from lorafleet_router.errors import StartError
from lorafleet_router.lifetime import Lifetime
from lorafleet_router.telemetry.logs import LogHandler


def test_only_a_task_that_nobody_stopped_is_a_failure():
    async def wait_on(future):
        await future

    async def run():
        async with Lifetime() as lifetime:
            stopped = lifetime.start_task(asyncio.Event().wait())
            lasting = lifetime.start_task(asyncio.Event().wait())
            await lifetime.start_task(asyncio.sleep(0))
            stopped.cancel()
            await asyncio.wait([stopped])
            assert not lifetime.failure.done()

            awaited = asyncio.get_running_loop().create_future()
            lifetime.start_task(wait_on(awaited))
            awaited.cancel()
            assert "wait_on" in str(await lifetime.failure)
        await asyncio.wait([lasting])
        assert lasting.cancelled()

    asyncio.run(run())


def test_the_server_ends_with_the_error_of_its_accept_loop(monkeypatch, caplog):
    async def broken_accept(listener):
        raise ZeroDivisionError("a planted bug")

    monkeypatch.setattr(Listener, "_accept", broken_accept)
    launcher = Launcher(shard_command=(), prepare_model=asyncio.Event().wait, prepare_tokenizer=None)
    with pytest.raises(StartError, match="internal error"):
        asyncio.run(server.serve(Settings("base", port=0, grpc_port=0), launcher, LogHandler(descriptor=2)))
    assert "ZeroDivisionError: a planted bug" in caplog.text
