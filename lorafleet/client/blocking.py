"""The client for ordinary code. Threads may share one."""

import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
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

Stream = Generator[Completion, None, None]


class Client(Connection):
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        return Completion.from_message(self._call("Generate", requests.generate(prompt, options)))

    def generate_stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Closing or dropping the iterator stops the work."""
        return self._stream("GenerateStream", requests.generate(prompt, options))

    def chat(self, messages: Sequence[Fields], **options: Unpack[ChatOptions]) -> Completion:
        return Completion.from_message(self._call("Chat", requests.chat(messages, options)))

    def chat_stream(self, messages: Sequence[Fields], **options: Unpack[ChatOptions]) -> Stream:
        return self._stream("ChatStream", requests.chat(messages, options))

    def generate_many(
        self, items: Iterable[Prompt | Fields], *, concurrency: int = 64, **shared: Unpack[Options]
    ) -> list[Completion | LorafleetError]:
        """An item is a prompt, or options with `prompt` or `messages`. Each gets its result or its error, in order."""
        requests.check_many(items, concurrency)

        def run(item: Prompt | Fields) -> Completion | LorafleetError:
            try:
                return Completion.from_message(self._call(*requests.of_many(item, shared)))
            except LorafleetError as error:
                return error

        threads = ThreadPoolExecutor(concurrency)
        try:
            return list(threads.map(run, items))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def tokenize(self, text: str, *, adapter: str | None = None, add_special_tokens: bool = True) -> list[int]:
        request = requests.tokenize(text, adapter, add_special_tokens)
        return list(self._call("Tokenize", request).token_ids)

    def list_adapters(self) -> list[str]:
        return [adapter.name for adapter in self._call("ListAdapters", api.ListAdaptersRequest()).adapters]

    def close(self) -> None:
        """Cancels the calls that are open."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _channel(self) -> Any:
        # Threads may get here together, and all must use the channel that `close` will close.
        return vars(self).setdefault("_channel", self._open(grpc))

    @cached_property
    def _stub(self) -> InferenceStub:
        return InferenceStub(self._channel)

    def _call(self, method: str, request: Any) -> Any:
        attempts = self._attempts()
        while True:
            try:
                return getattr(self._stub, method)(request, **attempts.arguments)
            except grpc.RpcError as error:
                time.sleep(attempts.delay(error))

    def _stream(self, method: str, request: Any) -> Stream:
        attempts = self._attempts()
        while True:
            call = getattr(self._stub, method)(request, **attempts.arguments)
            try:
                for message in call:
                    attempts.commit()
                    yield Completion.from_message(message)
                return
            except grpc.RpcError as error:
                time.sleep(attempts.delay(error))
            finally:
                call.cancel()
