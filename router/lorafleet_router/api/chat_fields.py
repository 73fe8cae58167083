"""The parts of a conversation that several wire formats share: messages, functions and calls.

/openapi.json publishes the name and the docstring of each class here, so those are written for users of the API.
"""

from typing import Any, Required, TypedDict

import msgspec

from lorafleet_router.errors import RequestError, quoted
from lorafleet_router.request import Chat, Json

# The schema of a function's result, under the names that Transformers' get_json_schema and Gemma's templates use.
_Result = TypedDict("_Result", {"return": Json | None, "response": Json | None}, total=False)


# A dictionary and not a struct, so that it keeps the caller's order of keys, which many templates print.
class Function(_Result, total=False):
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    name: Required[str]
    description: str | None
    parameters: Json | None
    strict: bool | None


class FunctionCall(msgspec.Struct):
    """The function that was called, and its arguments, as a JSON object or as the text of one."""

    name: str
    arguments: str | Json | None = None

    def plain(self) -> Json:
        return {"name": self.name, "arguments": self.arguments or {}}


class ToolCall(msgspec.Struct):
    """A call that the model made earlier in the conversation."""

    function: FunctionCall
    id: str | None = None

    def plain(self) -> Json:
        return {"id": self.id or "", "type": "function", "function": self.function.plain()}


class ContentPart(msgspec.Struct):
    """One part of a message's content: a `text`, or an assistant's `refusal`. Images and audio are not supported."""

    type: str
    text: str | None = None
    refusal: str | None = None

    def plain(self) -> Json:
        if self.type not in ("text", "refusal"):
            raise _not_text(f"a part of type {quoted(self.type)}")
        text = getattr(self, self.type)
        if text is None:
            raise RequestError(400, f"a part of type {self.type} needs the field {self.type}", "messages")
        return {"type": self.type, self.type: text}


class Message(msgspec.Struct):
    """One message of a conversation. Only an assistant's message may have no content.

    `reasoning_content`, `reasoning` and `thinking` are three names for what an assistant thought before it answered.
    """

    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    # These are declared so that they are refused. The model would otherwise answer without having seen them.
    audio: Any = None
    images: Any = None

    def plain(self) -> Json:
        """The message as plain data, without the optional fields that are empty."""
        if self.audio or self.images:
            raise _not_text("audio" if self.audio else "images")
        if self.content is None and self.role != "assistant":
            raise RequestError(400, "only an assistant's message may have no content", "messages")
        content = [part.plain() for part in self.content] if isinstance(self.content, list) else self.content
        optional = {
            "name": self.name or None,
            "tool_calls": [call.plain() for call in self.tool_calls] if self.tool_calls else None,
            "tool_call_id": self.tool_call_id or None,
            "function_call": self.function_call.plain() if self.function_call else None,
            "reasoning_content": self.reasoning_content,  # some templates tell empty reasoning from none
            "reasoning": self.reasoning,
            "thinking": self.thinking,
            "refusal": self.refusal or None,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        return {"role": self.role, "content": content or "", **given}


def _not_text(what: str) -> RequestError:
    message = f"a message has {what}, but this server takes only text; leave it out, or send a part of type 'text'"
    return RequestError(400, message, "messages", "unsupported_parameter")


def make_chat(
    messages: list[Message],
    template_kwargs: Json,
    *,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    documents: list[Json] | None = None,
) -> Chat:
    """`template_kwargs` win over the options of the same names."""
    variables: Json = {}
    if add_generation_prompt is not None:
        variables["add_generation_prompt"] = add_generation_prompt
    if continue_final_message:
        variables["continue_final_message"] = True
    if documents:
        variables["documents"] = documents
    if not isinstance(template_kwargs.get("continue_final_message", False), bool):
        raise RequestError(400, "continue_final_message must be true or false", "chat_template_kwargs")
    return Chat([message.plain() for message in messages], variables | template_kwargs)
