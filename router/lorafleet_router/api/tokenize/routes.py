"""Text to tokens and back. LoRAX and vLLM share the path /tokenize, and `inputs` tells LoRAX's body from vLLM's."""

import msgspec
from aiohttp import web

from lorafleet_router.admission import limits
from lorafleet_router.api import fields
from lorafleet_router.api.http.bodies import read_body, read_object, takes, validate
from lorafleet_router.api.http.middleware import ERROR_SHAPE, STATE, bearer_key, json_response
from lorafleet_router.api.lorax import routes as lorax
from lorafleet_router.api.lorax.requests import WIRE_NAMES
from lorafleet_router.api.openai.requests import Tool
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Chat, Json, Request
from lorafleet_router.text import prompts
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.tokenizer import Tokenizer

routes = web.RouteTableDef()


class LoraxTokenizeBody(msgspec.Struct):
    inputs: str
    add_special_tokens: bool = True


class TokenizeBody(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[fields.Message] | None = None
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError(400, "give one of prompt, messages and inputs", "prompt")
        variables = {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs
        chat = Chat([message.for_template() for message in self.messages or ()], variables)
        tools = fields.tools([tool.function for tool in self.tools], "auto", None, True)
        prompt, names = (chat, {"prompt": "messages"}) if self.prompt is None else (self.prompt, {})
        return Request(
            model=self.model,
            prompts=(prompt,),
            tools=tools,
            add_special_tokens=self.add_special_tokens,
            wire_names=names,
        )


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]
    model: str | None = None


@routes.post("/tokenize")
@takes(TokenizeBody, LoraxTokenizeBody)
async def tokenize(http: web.Request) -> web.Response:
    """The tokens of a text or a chat: as at vLLM, or with `inputs` as at LoRAX."""
    state = http.app[STATE]
    tenant, given = state.access.tenant(bearer_key(http)), await read_object(http)
    http[ERROR_SHAPE] = lorax.error_shape if "inputs" in given else None
    supervisor, _, admission = state.ready()
    if "inputs" in given:
        text = validate(given, LoraxTokenizeBody)
        request = Request(
            model=None, prompts=(text.inputs,), add_special_tokens=text.add_special_tokens, wire_names=WIRE_NAMES
        )

        def with_offsets(chat_config: ChatConfig, tokenizer: Tokenizer) -> list[Json]:
            prompts.tokenize(request, chat_config, tokenizer)  # refuses what is too long, and quickly
            found = tokenizer.encode_with_offsets(text.inputs, text.add_special_tokens)
            parts = zip(found.ids, found.offsets, strict=True)
            return [
                {"id": n, "text": tokenizer.id_to_token(n), "start": start, "stop": stop} for n, (start, stop) in parts
            ]

        return json_response(await admission.with_tokenizer(request, tenant, with_offsets))
    body = validate(given, TokenizeBody)
    request = body.request()

    def listed(chat_config: ChatConfig, tokenizer: Tokenizer) -> Json:
        ids = prompts.tokenize(request, chat_config, tokenizer)
        entries = list(map(tokenizer.id_to_token, ids)) if body.return_token_strs else None
        context = supervisor.budget.capacity.context
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": entries}

    return json_response(await admission.with_tokenizer(request, tenant, listed))


@routes.post("/detokenize")
@takes(DetokenizeBody)
async def detokenize(http: web.Request) -> web.Response:
    """vLLM: the text of these tokens, special ones included."""
    state = http.app[STATE]
    tenant, body = state.access.tenant(bearer_key(http)), await read_body(http, DetokenizeBody)
    request = Request(model=body.model, prompts=(body.tokens,), wire_names={"prompt": "tokens"})

    def decode(chat_config: ChatConfig, tokenizer: Tokenizer) -> Json:
        limits.check_tokens("tokens", ids := prompts.tokenize(request, chat_config, tokenizer), chat_config.vocab)
        return {"prompt": tokenizer.decode(ids, continues=False, special=True)}

    return json_response(await state.ready().admission.with_tokenizer(request, tenant, decode))
