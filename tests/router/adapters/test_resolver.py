"""When an adapter's source is checked, who waits for that, and what a failed check leaves."""

import asyncio

import grpc
import pytest

from lorafleet_router.adapters import failures, resolver
from lorafleet_router.adapters.resolver import Freshness
from lorafleet_router.errors import RequestError, ShardError
from tests.support.adapter_cache import Adapters, FakeExecutor, cancel, run, settle

BROKEN = ShardError(grpc.StatusCode.INVALID_ARGUMENT, "it is cut short", retry_after=0)


async def resident(overdue=0, **source):
    """`a` is cached, and its next check has been due for that many seconds."""
    executor = FakeExecutor(**source)
    adapters = Adapters(executor)
    await adapters.use("a")
    adapters.registry.resolved("a").trusted_until -= executor.reply["trust_seconds"] + overdue
    return executor, adapters


def test_the_recheck_of_a_slow_source_runs_behind_requests_and_is_shared():
    async def scenario():
        executor, adapters = await resident(slow_source=True)
        answers = executor.look_gates["a"] = asyncio.Event()
        executor.contents["a"] = "new"
        requests = [adapters.start("a") for _ in range(5)]
        await settle()
        assert [request.result() for request in requests] == ["a"] * 5
        answers.set()
        await settle()
        assert await adapters.use("a") == "new"
        assert (executor.looks["a"], adapters.cache.used_bytes) == (2, 0)

    run(scenario())


@pytest.mark.parametrize(("slow_source", "overdue"), [(False, 0), (False, 3600), (True, 3600)])
def test_a_folder_or_a_long_idle_adapter_is_checked_before_it_answers(slow_source, overdue):
    async def scenario():
        executor, adapters = await resident(overdue, slow_source=slow_source)
        executor.contents["a"] = "new"
        assert await adapters.use("a") == "new"

        executor, adapters = await resident(overdue, slow_source=slow_source)
        adapters.registry.resolved("a").last_seen -= resolver.MISSING_SECONDS
        executor.contents["a"] = executor.contents["misspelt"]
        with pytest.raises(RequestError, match="does not exist"):
            await adapters.use("a")

    run(scenario())


def test_a_long_idle_adapter_waits_for_its_new_files_but_not_for_a_silent_source(monkeypatch):
    monkeypatch.setattr(resolver, "SLOW_LOOK_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(resolver, "RECHECK_WAIT_SECONDS", 3600)

    async def scenario():
        executor, reading = await resident(3600, slow_source=True)
        executor.contents["a"] = "new"
        downloaded = executor.read_gates["a"] = asyncio.Event()
        waiting = reading.start("a")
        await settle()

        executor, silent = await resident(3600, slow_source=True)
        executor.look_gates["a"] = asyncio.Event()
        assert await silent.use("a") == "a"
        downloaded.set()
        assert await waiting == "new"

    run(scenario())


@pytest.mark.parametrize(("source", "flag", "looks"), [(60, None, 1), (0, None, 3), (0, 60, 1), (60, 0, 3)])
def test_the_flag_replaces_the_sources_interval(source, flag, looks):
    async def scenario():
        adapters = Adapters(FakeExecutor(trust_seconds=source), recheck_seconds=flag)
        for _ in range(3):
            await adapters.use("a")
        assert adapters.executor.looks["a"] == looks

    run(scenario())


@pytest.mark.parametrize(
    "options", [{"freshness": Freshness.SETTLED}, {"freshness": Freshness.REREAD}, {"digest": "new"}], ids=str
)
def test_a_load_or_a_new_digest_is_not_answered_by_a_check_that_began_before_it(options):
    async def scenario():
        executor, adapters = await resident(slow_source=True)
        answers = executor.look_gates["a"] = asyncio.Event()
        await adapters.use("a")
        await settle()
        executor.contents["a"] = "new"
        loading = adapters.start("a", **options)
        await settle()
        answers.set()
        assert await loading == "new"

    run(scenario())


def test_verifying_never_takes_files_that_are_being_written(monkeypatch):
    monkeypatch.setattr(resolver, "SETTLE_WAIT_SECONDS", 0.02)
    monkeypatch.setattr(resolver, "SETTLE_POLL_SECONDS", 0.01)

    async def scenario():
        executor, adapters = await resident()
        executor.contents["a"] = "half copied"
        executor.unsettled.add("a")
        async with adapters.hold("a", freshness=Freshness.SETTLED) as resolved:
            with pytest.raises(RequestError, match="still being written"):
                failures.check_is_current("a", resolved, "model")
        await settle()
        assert (executor.prepared, adapters.cache.used_bytes) == (["a"], 0)

    run(scenario())


@pytest.mark.parametrize("mend", ["a", "new"])
def test_a_failed_update_counts_until_it_is_mended_though_no_request_comes(monkeypatch, mend):
    monkeypatch.setattr(resolver, "FAILING_ROUND_SECONDS", 0)

    async def scenario():
        executor, adapters = await resident(trust_seconds=0)
        executor.contents["a"] = BROKEN
        assert await adapters.use("a") == "a"
        rechecking = asyncio.create_task(adapters.resolver.recheck_failing())
        await settle()
        assert set(adapters.registry.failing) == {"a"}
        executor.contents["a"] = mend
        await settle()
        assert not adapters.registry.failing
        await cancel(rechecking)

    run(scenario())


def test_the_start_of_a_digest_must_fit_one_version():
    async def scenario():
        executor, adapters = await resident(trust_seconds=0)
        for digest in ("0123456789ab0", "0123456789ab1"):
            executor.contents["a"] = digest
            await adapters.use("a")
        assert await adapters.use("a", digest="0123456789ab0") == "0123456789ab0"
        with pytest.raises(RequestError, match="give one of 0123456789ab0, 0123456789ab1") as refusal:
            await adapters.use("a", digest="0123456789ab")
        await settle()
        assert (refusal.value.status, adapters.cache.used_bytes) == (400, 0)

    run(scenario())
