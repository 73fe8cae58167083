"""A chat's prompt, made in this process by the code that a request's body goes through."""

from lorafleet_router.api.field_rules import parse
from lorafleet_router.api.openai.requests import ChatBody
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.conversation import render_chat
from lorafleet_router.text.prompts import chat_arguments

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # those of the tiny model


def prompt_of(template, messages, **fields):
    request = parse({"messages": messages, **fields}, ChatBody).request("base")
    config = ChatConfig(template=template, special_tokens=SPECIAL_TOKENS, end_tokens=frozenset(), vocab=0)
    return render_chat(*chat_arguments(request, request.prompts[0], config))
