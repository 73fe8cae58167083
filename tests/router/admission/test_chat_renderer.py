"""Chat templates in real worker processes: their limits, and what a costly one leaves to the others."""

import asyncio
import contextlib
import subprocess
import sys

import psutil
import pytest
import uvloop

from lorafleet_router.admission import chat_renderer
from lorafleet_router.admission.chat_renderer import ChatRenderer
from lorafleet_router.errors import RequestError
from lorafleet_router.text import template_pool, template_worker
from lorafleet_router.text.chat_config import ChatConfig
from tests.support.server import environment

ECHO = "{{ messages[0].content }}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
CONFIG = ChatConfig(template=None, special_tokens={}, end_tokens=frozenset(), vocab=1)


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(chat_renderer, "QUICK_CPU_SECONDS", 0.05)
    monkeypatch.setattr(chat_renderer, "CPU_SECONDS", 0.15)


def workers():
    commands = {child: child.as_dict(["cmdline"])["cmdline"] or () for child in psutil.Process().children()}
    return [child for child, command in commands.items() if template_worker.__name__ in command]


def run(scenario):
    """Gives the scenario a function that returns a chat's prompt, or its error's status and message."""

    async def main():
        async with contextlib.aclosing(renderer := ChatRenderer()):

            async def chat(source, content="Hi", tenant="", model="", messages=1):
                try:
                    arguments = (source, [{"role": "user", "content": content}] * messages, {})
                    return await renderer.render(arguments, CONFIG, tenant, model)
                except RequestError as error:
                    return f"{error.status} {error.message}"

            await scenario(chat)
        assert not workers()

    uvloop.run(main())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ 9 ** (9 ** 9) }}", "takes over 0.15 s or 512 MiB even for one short message"),  # as it compiles
        ("{{ 'x' * 10 ** 10 }}", "takes over 0.15 s or 512 MiB even for one short message"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (
            "{{ 'x' * 2 * 10 ** 6 if messages[0].content == 'Hi' else messages[0].content }}",
            "wrote 2,000,000 characters, over the limit",
        ),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "RecursionError"),
        ("x" * (2 << 20), "has 2,097,152 characters, over the limit of 1,048,576"),
    ],
    ids=["power", "memory", "recursion", "output", "nesting", "source"],
)
def test_a_costly_template_is_stopped_and_the_next_one_works(source, cause, monkeypatch):
    if "takes over" not in cause:  # these end by themselves, and must not race the shortened limit
        monkeypatch.setattr(chat_renderer, "CPU_SECONDS", 2)

    async def scenario(chat):
        refusal = await chat(source)
        assert refusal.startswith("400 the chat template")
        assert cause in refusal
        assert await chat(ECHO) == "Hi"

    run(scenario)


def test_hundreds_of_chats_to_an_endless_template_cost_a_few_runs_and_others_go_first(monkeypatch):
    started = []
    spawn = template_pool._Worker.spawn
    monkeypatch.setattr(template_pool._Worker, "spawn", lambda: started.append(1) or spawn())

    async def scenario(chat):
        endless = [asyncio.create_task(chat(LOOPS, f"chat {number}", model=str(number))) for number in range(300)]
        await asyncio.sleep(0)
        assert await chat(ECHO) == "Hi"
        assert not any(task.done() for task in endless)
        for refusal in await asyncio.gather(*endless):
            assert "even for one short message" in refusal
        assert len(started) <= 5

    run(scenario)


def test_a_conversation_that_passes_the_limit_gets_the_template_refused_for_nobody():
    source = "{% if 'costly' in messages[0].content %}" + LOOPS + "{% endif %}" + ECHO

    async def scenario(chat):
        assert (await chat(source, "costly", tenant="a")).endswith("for this conversation; shorten it")
        assert await chat(source, tenant="a") == await chat(source, tenant="b") == "Hi"
        assert await chat(source, "long" * 300_000) == "long" * 300_000

    run(scenario)


def test_a_conversation_of_many_messages_gets_more_time(monkeypatch):
    monkeypatch.setattr(chat_renderer, "CPU_SECONDS_PER_100_MESSAGES", 0.1)
    source = "{% if messages | length > 99 %}" + LOOPS + "{% endif %}" + ECHO

    async def scenario(chat):
        assert "takes over 0.35 s or 512 MiB for this conversation" in await chat(source, messages=200)

    run(scenario)


def test_a_client_that_leaves_does_not_give_its_answer_to_the_next():
    async def scenario(chat):
        await chat(ECHO)
        leaving = asyncio.create_task(chat(ECHO, "mine"))
        for _ in range(2):  # it takes its turn, and then sends its job
            await asyncio.sleep(0)
        leaving.cancel()
        assert [await chat(ECHO, str(number)) for number in range(3)] == ["0", "1", "2"]

    run(scenario)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_frozen_worker_is_replaced_and_no_chat_is_lost(monkeypatch, fault):
    monkeypatch.setenv("LORAFLEET_API_KEY", "secret")

    async def scenario(chat):
        await chat(ECHO)
        [worker] = workers()
        assert "LORAFLEET_API_KEY" not in worker.environ()
        getattr(worker, fault)()
        monkeypatch.setattr(template_pool, "FROZEN_SECONDS", 0.5)
        assert await chat(ECHO) == "Hi"
        assert worker not in workers()

    run(scenario)


def test_a_worker_imports_little_and_exits_when_its_router_is_gone():
    command = [sys.executable, "-X", "importtime", "-m", template_worker.__name__]
    finished = subprocess.run(command, input=b"", capture_output=True, env=environment(), timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.decode().splitlines()}
    assert "jinja2" in imported
    assert imported.isdisjoint({"torch", "transformers", "tokenizers", "grpc", "numpy"})
