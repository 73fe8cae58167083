"""OpenAI's routes, and the shape of their answers."""

import secrets
import time
from typing import Any

from aiohttp import web

from lorafleet_router.api.http import STATE, EventStream, bearer_key, json_response, read_object
from lorafleet_router.api.openai_requests import ChatBody, CompletionBody, parse
from lorafleet_router.errors import RequestError
from lorafleet_router.generation import Generation
from lorafleet_router.request import Event, Request, Token
from lorafleet_router.state import State

routes = web.RouteTableDef()
Json = dict[str, Any]
STARTED = int(time.time())


@routes.post("/v1/chat/completions")
async def chat_completions(http: web.Request) -> web.StreamResponse:
    return await _generate(http, ChatBody)


@routes.post("/v1/completions")
async def completions(http: web.Request) -> web.StreamResponse:
    return await _generate(http, CompletionBody)


@routes.get("/v1/models")
async def models(http: web.Request) -> web.Response:
    state = http.app[STATE]
    tenant = state.access.tenant(bearer_key(http))
    names = [state.settings.base_name, *await state.ready().catalog.names(tenant)]
    return json_response({"object": "list", "data": [_describe(state, name) for name in names]})


@routes.get("/v1/models/{name:.+}")
async def model(http: web.Request) -> web.Response:
    """Unlike the list, this validates the adapter."""
    state, name = http.app[STATE], http.match_info["name"]
    tenant = state.access.tenant(bearer_key(http))
    conventions = await state.ready().admission.conventions(name, tenant)
    return json_response(_describe(state, name) | {"vocab_size": conventions.vocab})


def _describe(state: State, name: str) -> Json:
    base, context = state.settings.base_name, state.ready().supervisor.budget.capacity.context
    fixed = {"object": "model", "created": STARTED, "owned_by": "lorafleet", "max_model_len": context}
    return {"id": name, "parent": None if name == base else base} | fixed


async def _generate(http: web.Request, kind: type[ChatBody] | type[CompletionBody]) -> web.StreamResponse:
    state = http.app[STATE]
    tenant = state.access.tenant(bearer_key(http))
    body: ChatBody | CompletionBody = parse(await read_object(http), kind)
    request = body.request(state.settings.base_name)
    async with state.ready().admission.admit(request, tenant) as generation:
        answer = Answer(body, request, generation, body.model or state.settings.base_name)
        del body, request  # the prompt's text or list is the largest thing that a waiting request would hold
        if not answer.streams:
            return json_response(answer.message(await generation.whole()) | {"usage": answer.usage()})
        stream = EventStream(http)
        await stream.open()
        try:
            async for event in generation.events():
                await stream.send(*answer.chunks(event), done=event.finish is not None)
        except RequestError as error:
            await stream.send(error.body(), done=True)
        return stream.response


class Answer:
    def __init__(self, body: ChatBody | CompletionBody, request: Request, generation: Generation, model: str) -> None:
        self.streams = body.stream
        self._generation, self._chat, self._options = generation, isinstance(body, ChatBody), body.stream_options
        self._token_ids, self._logprobs, self._first = body.return_token_ids, request.logprobs is not None, True
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": generation.digest or None,
        }

    def chunks(self, event: Event) -> list[Json]:
        chunk = self.message(event)
        if not self._options.include_usage:
            return [chunk]
        chunk["usage"] = self.usage() if self._options.continuous_usage_stats else None
        return [chunk, {**self._head, "choices": [], "usage": self.usage()}] if event.finish else [chunk]

    def message(self, event: Event) -> Json:
        """A whole answer or one chunk."""
        logprobs = self._format_logprobs(event.tokens) if self._logprobs else None
        choice: Json = {"index": 0, "logprobs": logprobs, "finish_reason": event.finish}
        message = {**self._head, "choices": [choice]}
        if not self._chat:
            choice["text"] = event.text
        elif self._first:
            choice["delta" if self.streams else "message"] = {"role": "assistant", "content": event.text}
        else:
            choice["delta"] = {"content": event.text}
        if self._token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
            if self._first:
                (message if self._chat else choice)["prompt_token_ids"] = self._generation.prompt_ids
        self._first = False
        return message

    def usage(self) -> Json:
        prompt, new = self._generation.prompt_tokens, self._generation.new_tokens
        details = {"cached_tokens": self._generation.cached_tokens}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": details,
        }

    def _format_logprobs(self, tokens: list[Token]) -> Json:
        own = {"token_logprobs": [token.logprob for token in tokens]}
        if self._chat:
            content = [
                self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.top]}
                for token in tokens
            ]
            return {"content": content} | (own if self._token_ids else {})
        return own | {
            "tokens": [self._spell(token.id) for token in tokens],
            "top_logprobs": [
                {self._spell(t): p for t, p in [*token.top, (token.id, token.logprob)]} for token in tokens
            ],
            "text_offset": [token.offset for token in tokens],
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(self._generation.spelling(token))}

    def _spell(self, token: int) -> str:
        """Part of a character is shown as escapes, so that two such tokens stay apart."""
        return self._generation.spelling(token).decode(errors="backslashreplace")
