"""The router's life: listen, warm up, serve, and drain at a signal."""

import asyncio
import contextlib
import gc
import ipaddress
import json
import logging
import shlex
import signal
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.adapters.resolver import Adapters
from lorafleet_router.admission.admit import Admission
from lorafleet_router.admission.grammars import GrammarCompiler
from lorafleet_router.api.admin import routes as admin
from lorafleet_router.api.grpc import service as grpc_service
from lorafleet_router.api.http import health, metrics, openapi, ui
from lorafleet_router.api.http import middleware as http
from lorafleet_router.api.http.listener import Listener, raise_file_limit, tls_context
from lorafleet_router.api.lorax import routes as lorax
from lorafleet_router.api.openai import routes as openai
from lorafleet_router.api.state import Parts, State
from lorafleet_router.api.tokenize import routes as tokens
from lorafleet_router.errors import RequestError, StartError
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.request import OPERATOR
from lorafleet_router.text import chat_config
from lorafleet_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
LEAST_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class Host:
    """What the router needs from whoever starts it."""

    shard_command: Sequence[str]
    prepare_launch: Callable[[], Awaitable[pb.Launch]]  # may download the model; the probes answer meanwhile
    prepare_tokenizer: Callable[[Path], Coroutine[Any, Any, Path]]  # from the model's folder to the tokenizer's
    on_ready: Callable[[str], Coroutine[Any, Any, None]] | None = None  # given the server's URL


async def serve(state: State, host: Host) -> None:
    """Returns after SIGTERM or SIGINT. A second signal cuts the drain short."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async with contextlib.AsyncExitStack() as stack:

        def background(work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
            task = asyncio.create_task(work)
            stack.callback(task.cancel)
            return task

        _observe(state, stack)
        listener = await _listen(state, stack, background)
        address = f"[{listener.host}]" if ":" in listener.host else listener.host
        grpc_port = await stack.enter_async_context(grpc_service.serve(state, address))
        scheme = "https" if state.settings.tls_cert else "http"
        url = f"{scheme}://{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(address, address) }:{listener.port}"
        log.info("Listening on %s, and for gRPC on port %d", url, grpc_port)

        async def start() -> None:
            state.parts = await _warm_up(state, host, listener.requests, stack, background)
            await _announce(state, url)
            if host.on_ready:
                await host.on_ready(url)

        starting = background(start())
        signalled = background(signals.get())
        await asyncio.wait([starting, signalled], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
            await signalled
        starting.cancel()
        if state.parts:
            await _drain(state.parts, listener, state.settings.drain_timeout, signals)


Background = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]


def _observe(state: State, stack: contextlib.AsyncExitStack) -> None:
    stack.enter_context(state.log.in_format(state.settings.log_format))
    if endpoint := state.settings.otlp_endpoint:
        try:
            from lorafleet_router.telemetry.traces import Traces
        except ImportError as error:
            raise StartError(f"--otlp-endpoint needs OpenTelemetry ({error}): pip install '.[traces]'") from None
        state.traces = Traces(endpoint)
        stack.callback(state.traces.close)


async def _listen(state: State, stack: contextlib.AsyncExitStack, background: Background) -> Listener:
    settings = state.settings
    files = raise_file_limit()
    tls = tls_context(settings.tls_cert, settings.tls_key)
    listener = Listener(settings.host, settings.port, files, settings.client_timeout, tls)
    state.loopback = ipaddress.ip_address(listener.host).is_loopback
    if listener.requests < settings.max_concurrent_requests:
        log.warning(
            "The open-file limit of %d leaves room for %d requests at once, not %d; more get a 429. "
            "Raise the hard limit (ulimit -Hn) to serve them.",
            *(files, listener.requests, settings.max_concurrent_requests),
        )
    app = web.Application(middlewares=[http.guard])
    app[http.STATE] = state
    app.on_response_prepare.append(http.add_headers)
    for module in (openai, lorax, tokens, admin, health, metrics, openapi, ui):
        app.add_routes(module.routes)
    # The listener times idle connections, including those that have not sent a first request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1, keepalive_timeout=1e9)
    logging.getLogger("aiohttp.server").addFilter(http.is_not_about_a_bad_request)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    assert runner.server is not None
    background(listener.run(runner.server))
    return listener


async def _warm_up(
    state: State, host: Host, descriptors: int, stack: contextlib.AsyncExitStack, background: Background
) -> Parts:
    settings, launch = state.settings, await host.prepare_launch()
    folder = Path(launch.model_dir)
    supervisor = Supervisor(settings, host.shard_command, launch, state.log.write)
    stack.push_async_callback(supervisor.stop)
    numbers = launch.dummy_weights and not (folder / "tokenizer.json").exists()
    log.info("Starting the shard")
    if numbers:
        await supervisor.start()
        text_folder = folder
        tokenizer = Tokenizer.of_numbers(supervisor.info.vocab_size)
    else:
        text_folder, _ = await asyncio.gather(
            background(host.prepare_tokenizer(folder)), background(supervisor.start())
        )
        tokenizer = await asyncio.to_thread(Tokenizer.load, text_folder)
    background(supervisor.run())

    base = chat_config.of_model(folder, text_folder, tokenizer, supervisor.info.vocab_size)
    cache_bytes = settings.adapter_cache_size or max(LEAST_CACHE_BYTES, 2 * supervisor.budget.adapters)
    adapters = Adapters(
        supervisor, partial(chat_config.of_adapter, base=base, tokenizer=tokenizer), cache_bytes, settings.model
    )
    catalog = AdapterRegistry(settings, supervisor, adapters)
    try:
        await adapters.names(limit=1)  # waits for the loader, so that the first request does not
        for name, _ in settings.lora_modules:
            async with adapters.use(name, name):
                pass
        for name in settings.preload_adapter:
            async with catalog.use(name, OPERATOR):
                pass
    except RequestError as error:
        raise StartError(error.message) from None
    gc.freeze()
    grammars = GrammarCompiler(supervisor, text_folder / "tokenizer.json", base.end_tokens)
    return Parts(supervisor, catalog, Admission(settings, supervisor, catalog, tokenizer, base, grammars, descriptors))


async def _announce(state: State, url: str) -> None:
    supervisor, catalog, admission = state.ready()
    names = await catalog.adapters.names(limit=1)
    route = "chat/completions" if admission.base.template else "completions"
    prompt = {"messages": [{"role": "user", "content": "Hello"}]} if admission.base.template else {"prompt": "Hello"}
    model = next(iter(names), state.settings.base_name)
    length = min(32, supervisor.budget.capacity.context // 4)
    data = json.dumps({"model": model, **prompt, "max_tokens": length})
    graphs = f", {supervisor.graphs} graphs" if supervisor.graphs else ""
    log.info("Model: %s (%s%s)", state.settings.base_name, supervisor.info.summary, graphs)
    if state.settings.adapter_dir and not names:
        log.warning("There is no adapter under --adapter-dir yet")
    log.info("%s", supervisor.budget.table())
    headers = "-H 'Content-Type: application/json'"
    if state.settings.api_key or state.settings.tenants:
        headers += ' -H "Authorization: Bearer $KEY"'
    log.info("The status page is at %s/ui", url)
    log.info("Ready. Try:\n  curl %s/v1/%s %s -d %s", url, route, headers, shlex.quote(data))


async def _drain(parts: Parts, listener: Listener, seconds: float, signals: "asyncio.Queue[None]") -> None:
    async def wait_for_requests(seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while (parts.admission.open_requests or listener.has_unsent) and signals.empty():
                    await asyncio.sleep(0.02)

    parts.admission.draining = True
    if parts.admission.open_requests:
        log.info("Shutting down after %d open requests, within %g s", parts.admission.open_requests, seconds)
    await wait_for_requests(seconds)
    parts.supervisor.give_up("the server shut down before this request finished (--drain-timeout)")
    while not signals.empty():
        signals.get_nowait()
    await wait_for_requests(1)
