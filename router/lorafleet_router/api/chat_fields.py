"""The parts of a conversation that several wire formats share: messages, functions and calls.

/openapi.json publishes the name and the docstring of each class here, so those are written for users of the API.
"""

import contextlib
from typing import Literal

import msgspec

from lorafleet_router.api.http.bodies import json_object
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json


class Function(msgspec.Struct, omit_defaults=True):
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    parameters: Json | None = None


class FunctionCall(msgspec.Struct):
    """The function that was called, and its arguments, as a JSON object or as the text of one."""

    name: str
    arguments: str | Json | None = None


class ToolCall(msgspec.Struct):
    """A call that the model made earlier in the conversation."""

    function: FunctionCall
    id: str | None = None

    def for_template(self) -> Json:
        """Chat templates expect the arguments as an object. Text that is not valid JSON is passed on as it is."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with contextlib.suppress(RequestError):
                arguments = json_object(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id or "", "type": "function", "function": function}


class TextPart(msgspec.Struct):
    """One part of a message's content. Only text is supported, and the parts are joined with newlines."""

    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    """One message of a conversation. Only an assistant's message may have no content."""

    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        """The message as a chat template reads it: one text, and none of the optional fields that are empty."""
        if self.content is None and self.role != "assistant":
            raise RequestError(400, "only an assistant's message may have no content", "messages")
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        calls = [call.for_template() for call in self.tool_calls or ()]
        optional = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": text or ""} | {key: value for key, value in optional.items() if value}
