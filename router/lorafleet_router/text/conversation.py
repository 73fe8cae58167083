"""From a conversation to the text of its prompt, as Transformers' `apply_chat_template` makes it.

Everything here takes and returns plain data, and imports little, so that it can run in another process.
"""

from collections.abc import Mapping
from typing import Any

from lorafleet_router.text import template


class ConversationError(Exception):
    """The template cannot make a faithful prompt of this conversation. `field` is the part of the request at fault."""

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message, field)
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


def render_chat(source: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """The prompt that the template `source` makes, or a `ConversationError`.

    `variables` are the special tokens and the keyword arguments of `apply_chat_template`, such as `tools`.
    """
    try:
        return template.render(source, messages, variables).encode().decode()
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise ConversationError(f"the chat template failed: {error!r}"[:1000]) from None
