"""OpenAI's routes."""

import time

from aiohttp import web

from lorafleet_router.api.http.bodies import read_object, takes
from lorafleet_router.api.http.middleware import REPORT, STATE, EventStream, bearer_key, json_response
from lorafleet_router.api.openai.requests import ChatBody, CompletionBody, parse
from lorafleet_router.api.openai.responses import ResponseBuilder
from lorafleet_router.api.state import State
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

routes = web.RouteTableDef()
STARTED = int(time.time())


@routes.post("/v1/chat/completions")
@takes(ChatBody)
async def chat_completions(http: web.Request) -> web.StreamResponse:
    """Answers a conversation."""
    return await _generate(http, ChatBody)


@routes.post("/v1/completions")
@takes(CompletionBody)
async def completions(http: web.Request) -> web.StreamResponse:
    """Continues one or more prompts."""
    return await _generate(http, CompletionBody)


@routes.get("/v1/models")
async def models(http: web.Request) -> web.Response:
    """The base, and then every adapter that the key may use."""
    state = http.app[STATE]
    tenant = state.access.tenant(bearer_key(http))
    names = [state.settings.base_name, *await state.ready().catalog.names(tenant)]
    return json_response({"object": "list", "data": [_describe(state, name) for name in names]})


@routes.get("/v1/models/{name:.+}")
async def model(http: web.Request) -> web.Response:
    """One model. Unlike the list, this validates the adapter."""
    state = http.app[STATE]
    name = http.match_info["name"]
    tenant = state.access.tenant(bearer_key(http))
    chat_config = await state.ready().admission.chat_config(name, tenant)
    return json_response(_describe(state, name) | {"vocab_size": chat_config.vocab})


def _describe(state: State, name: str) -> Json:
    base = state.settings.base_name
    context = state.ready().supervisor.budget.capacity.context
    fixed = {"object": "model", "created": STARTED, "owned_by": "lorafleet", "max_model_len": context}
    return {"id": name, "parent": None if name == base else base} | fixed


async def _generate(http: web.Request, kind: type[ChatBody] | type[CompletionBody]) -> web.StreamResponse:
    state = http.app[STATE]
    report = http[REPORT]
    report.operation = "chat" if kind is ChatBody else "text_completion"
    tenant = state.access.tenant(bearer_key(http))
    body: ChatBody | CompletionBody = parse(await read_object(http), kind)
    request = body.request(state.settings.base_name)
    async with state.ready().admission.admit(request, tenant, report) as generation:
        answer = ResponseBuilder(body, request, generation, body.model or state.settings.base_name)
        del body, request  # the prompt's text or list is the largest thing that a waiting request would hold
        if not answer.streams:
            return json_response(answer.whole(await generation.whole()))
        stream = EventStream(http)
        await stream.open()
        try:
            async for events in generation.events():
                await stream.send(*answer.chunks(events), done=generation.done)
        except RequestError as error:
            report.fail(error)
            await stream.send(error.body(), done=True)
        return stream.response
