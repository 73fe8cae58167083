"""The parts of a request that several wire formats share.

msgspec publishes a class's docstring in /openapi.json, so what is only for readers of the code is in comments.
"""

import contextlib
from typing import Annotated, Any, Literal

import msgspec

from lorafleet_router.api.http.bodies import json_object
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Blend, Json, Tools
from lorafleet_router.sampling_params import ANY_OBJECT, Constraint

MAX_WEIGHT = 1_000_000
Weight = Annotated[float, msgspec.Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]
AdapterSource = Literal["local", "s3", "hub"]  # LoRAX's. Here the name and the server's flags decide


class MergedAdapters(msgspec.Struct):
    """LoRAX's merge of adapters."""

    ids: list[str]
    weights: list[Weight]
    merge_strategy: Literal["linear", "ties", "dare_linear", "dare_ties"] | None = None
    density: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    majority_sign_method: Literal["total", "frequency"] | None = None

    def blend(self, source: AdapterSource | None) -> Blend:
        strategy = self.merge_strategy or "linear"
        if len(self.ids) != len(self.weights):
            raise RequestError(
                400, f"merged_adapters has {len(self.ids)} ids and {len(self.weights)} weights", "merged_adapters"
            )
        if strategy != "linear" and not self.density:
            raise RequestError(400, f"{strategy} needs a density above 0, or nothing would be left", "merged_adapters")
        names = tuple(adapter_name(name, source) for name in self.ids)
        return Blend(
            names=names,
            weights=tuple(self.weights),
            strategy=strategy,
            density=self.density or 1,
            sign_by_frequency=self.majority_sign_method == "frequency",
        )


# OpenAI's wrapper around the schema of a response_format.
class JsonSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's, and LoRAX's, which puts the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Json | None = None

    def constraint(self) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise RequestError(400, "response_format needs json_schema.schema", "response_format")
        if self.type == "text":
            return None
        return ANY_OBJECT if schema is None else Constraint("json", schema)


# A tool that the model may call.
class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Json | None = None


# What a `ToolCall` asks for.
class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


# A call that the model made earlier in the conversation.
class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None

    def for_template(self) -> Json:
        """Templates expect the arguments as an object. What a model wrote need not be one."""
        arguments = self.function.arguments or {}
        with contextlib.suppress(RequestError):
            arguments = json_object(arguments) if isinstance(arguments, str) else arguments
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id or "", "type": "function", "function": function}


# One part of a message's content.
class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


# One message of a chat, as OpenAI has it.
class Message(msgspec.Struct):
    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise RequestError(400, "only an assistant's message may have no content", "messages")
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        calls = [call.for_template() for call in self.tool_calls or ()]
        more = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": text or ""} | {key: value for key, value in more.items() if value}


def tools(functions: list[Function], choice: Any, name: str | None, parallel: bool) -> Tools | None:
    """`choice` is "auto", "none" or "required"."""
    if not functions and choice != "required":
        return None
    return Tools(msgspec.to_builtins(functions), choice, name, parallel)


def adapter_name(name: str, source: AdapterSource | None) -> str:
    return f"s3://{name.removeprefix('s3://')}" if name and source == "s3" else name


def unsupported(name: str, *neutral: Any) -> RequestError:
    """The error for a field that would change the answer. `neutral` are its values that would not."""
    allowed = "".join(f", or set it to {msgspec.json.encode(value).decode()}" for value in neutral[:1])
    return RequestError(400, f"{name} is not supported; leave it out{allowed}", name, "unsupported_parameter")
