"""Between the messages of inference.proto, and requests and events."""

from array import array
from collections.abc import Iterable
from typing import Any

from lorafleet_proto import inference_pb2 as api
from lorafleet_router.admission.limits import MAX_BLENDED, MAX_MESSAGES, MAX_TOOLS
from lorafleet_router.api import fields
from lorafleet_router.api.http.bodies import json_object
from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Blend, Chat, Constraint, Event, Request, Token

TOOL_CHOICES = {
    api.TOOL_CHOICE_UNSPECIFIED: "auto",
    api.TOOL_CHOICE_AUTO: "auto",
    api.TOOL_CHOICE_NONE: "none",
    api.TOOL_CHOICE_REQUIRED: "required",
}
FINISH_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    "stop": api.FINISH_REASON_STOP,
    "length": api.FINISH_REASON_LENGTH,
    "tool_calls": api.FINISH_REASON_TOOL_CALLS,
}
MAX_CALLS = 10 * MAX_MESSAGES


def to_request(message: api.GenerateRequest | api.ChatRequest, stream: bool) -> Request:
    p = message.parameters
    # The other parameters have the same names as the fields of a Request.
    values: dict[str, Any] = {field.name: value for field, value in p.ListFields()}
    values |= {"stop": tuple(p.stop), "stop_token_ids": tuple(p.stop_token_ids), "logit_bias": dict(p.logit_bias)}
    model: str | Blend = message.adapter
    if blend := values.pop("blend", None):
        if model:
            raise RequestError(400, "give only one of adapter and blend", "blend")
        weights = tuple(part.weight for part in blend[: MAX_BLENDED + 1])
        if len(blend) > MAX_BLENDED or not all(abs(weight) <= fields.MAX_WEIGHT for weight in weights):
            limits = f"{MAX_BLENDED} adapters, with weights of up to {fields.MAX_WEIGHT:,} either way"
            raise RequestError(400, f"blend may have {limits}", "blend")
        model = Blend(tuple(part.name for part in blend), weights)
    if kind := p.WhichOneof("constraint"):
        values["constraint"] = _constraint(kind, values.pop(kind))
    names = {"model": "adapter", "constraint": kind or "tools"}
    if isinstance(message, api.ChatRequest):
        values = values | _chat(message)
        names = names | {"prompt": "messages"}
    else:
        prompt = array("q", message.prompt_token_ids.ids[:]) if message.HasField("prompt_token_ids") else message.prompt
        values |= {"prompts": (prompt,), "echo": message.echo}
    return Request(model, stream=stream, wire_names=names, **values)


def _constraint(kind: str, value: Any) -> Constraint:
    if kind == "json_schema":
        return Constraint("json", json_object(value, kind))
    return Constraint("regex", value) if kind == "regex" else Constraint("choice", value.texts[:])


def _chat(chat: api.ChatRequest) -> dict[str, Any]:
    if chat.tool_choice not in TOOL_CHOICES:
        raise RequestError(400, f"tool_choice is {chat.tool_choice}, which is not a ToolChoice", "tool_choice")
    # Millions of small messages fit into one call, and translating them would stop the event loop.
    if len(chat.messages) > MAX_MESSAGES or sum(len(m.tool_calls) for m in chat.messages) > MAX_CALLS:
        raise RequestError(400, f"messages is over the limit of {MAX_MESSAGES:,}, or {MAX_CALLS:,} calls", "messages")
    if len(chat.tools) > MAX_TOOLS:
        raise RequestError(400, f"tools is over the limit of {MAX_TOOLS}", "tools")
    messages = []
    for m in chat.messages:
        calls = [fields.ToolCall(fields.FunctionCall(call.name, call.arguments), call.id) for call in m.tool_calls]
        messages.append(fields.Message(m.role, m.content, m.name, calls, m.tool_call_id).for_template())
    functions = [
        fields.Function(t.name, t.description or None, json_object(t.parameters, "tools") if t.parameters else None)
        for t in chat.tools
    ]
    name = chat.required_tool if chat.HasField("required_tool") else None
    parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    choice = TOOL_CHOICES[chat.tool_choice] if name is None else "required"
    variables = json_object(chat.chat_template_kwargs or "{}", "chat_template_kwargs")
    return {"prompts": (Chat(messages, variables),), "tools": fields.tools(functions, choice, name, parallel)}


class Answer:
    def __init__(self, request: Request, generation: OutputProcessor) -> None:
        self._generation = generation
        self._logprobs = request.logprobs is not None
        self._unechoed = set(range(len(generation.choices) * request.echo))

    def completion(self, events: Iterable[Event]) -> api.Completion:
        generation = self._generation
        message = api.Completion(adapter_digest=generation.digest)
        for event in events:
            ids = [token.id for token in event.tokens]
            finish = FINISH_REASONS[event.finish]
            choice = message.choices.add(index=event.index, text=event.text, token_ids=ids, finish_reason=finish)
            for call in event.calls:
                choice.tool_calls.add(index=call.number, id=call.id, name=call.name, arguments=call.arguments)
            if self._logprobs:
                choice.tokens.extend(map(self._token, event.tokens))
            if event.index in self._unechoed:
                self._unechoed.remove(event.index)
                choice.prompt_tokens.extend(map(self._token, generation.choices[event.index].prompt()))
        if generation.done:
            message.usage.prompt_tokens, message.usage.cached_tokens = (
                generation.prompt_tokens,
                generation.cached_tokens,
            )
            message.usage.completion_tokens = generation.new_tokens
        return message

    def _token(self, token: Token) -> api.Token:
        spell = self._generation.tokenizer.spell
        others = [api.Token(id=other, text=spell(other), logprob=logprob) for other, logprob in token.top]
        return api.Token(id=token.id, text=spell(token.id), logprob=token.logprob, alternatives=others)
