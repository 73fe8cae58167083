"""The client for asyncio. It belongs to the event loop of its first call."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from lorafleet.client import requests
from lorafleet.client.connection import Connection
from lorafleet.client.errors import LorafleetError
from lorafleet.client.requests import ChatOptions, Fields, GenerateOptions, Options, Prompt
from lorafleet.client.results import Completion
from lorafleet_proto import inference_pb2 as api
from lorafleet_proto.inference_pb2_grpc import InferenceStub

Stream = AsyncGenerator[Completion, None]


class AsyncClient(Connection):
    """Cancelling a task stops the work of its call."""

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        return Completion.from_message(await self._call("Generate", requests.generate(prompt, options)))

    def generate_stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Closing or dropping the iterator stops the work."""
        return self._stream("GenerateStream", requests.generate(prompt, options))

    async def chat(self, messages: Sequence[Fields], **options: Unpack[ChatOptions]) -> Completion:
        return Completion.from_message(await self._call("Chat", requests.chat(messages, options)))

    def chat_stream(self, messages: Sequence[Fields], **options: Unpack[ChatOptions]) -> Stream:
        return self._stream("ChatStream", requests.chat(messages, options))

    async def generate_many(
        self, items: Iterable[Prompt | Fields], *, concurrency: int = 64, **shared: Unpack[Options]
    ) -> list[Completion | LorafleetError]:
        """An item is a prompt, or options with `prompt` or `messages`. Each gets its result or its error, in order."""
        requests.check_many(items, concurrency)
        waiting = enumerate(items)
        results = dict[int, Completion | LorafleetError]()

        async def work() -> None:
            for number, item in waiting:
                try:
                    results[number] = Completion.from_message(await self._call(*requests.of_many(item, shared)))
                except LorafleetError as error:
                    results[number] = error

        async with asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(work())
        return [results[number] for number in range(len(results))]

    async def tokenize(self, text: str, *, adapter: str | None = None, add_special_tokens: bool = True) -> list[int]:
        request = requests.tokenize(text, adapter, add_special_tokens)
        return list((await self._call("Tokenize", request)).token_ids)

    async def list_adapters(self) -> list[str]:
        return [adapter.name for adapter in (await self._call("ListAdapters", api.ListAdaptersRequest())).adapters]

    async def close(self) -> None:
        """Cancels the calls that are open."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> Any:
        return self._open(grpc.aio)

    @cached_property
    def _stub(self) -> InferenceStub:
        return InferenceStub(self._channel)

    async def _call(self, method: str, request: Any) -> Any:
        attempts = self._attempts()
        while True:
            try:
                return await getattr(self._stub, method)(request, **attempts.arguments)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.delay(error))

    async def _stream(self, method: str, request: Any) -> Stream:
        attempts = self._attempts()
        while True:
            call = getattr(self._stub, method)(request, **attempts.arguments)
            try:
                async for message in call:
                    attempts.commit()
                    yield Completion.from_message(message)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.delay(error))
            finally:
                call.cancel()
