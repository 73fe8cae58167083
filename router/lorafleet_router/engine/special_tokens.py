"""What the special tokens in an answer mean to its request. Most mean nothing, and are left out of the text."""

from collections.abc import Sequence

from lorafleet_router.request import Chat, Request
from lorafleet_router.text.reasoning import opened_by_prompt
from lorafleet_router.text.stops import SpecialStops
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_router.text.tool_calls import MARKERS


class SpecialTokens:
    """Worked out once for a request, and shared by its choices."""

    def __init__(self, request: Request, first_prompt: Sequence[int], tokenizer: Tokenizer) -> None:
        params = request.params
        tools = request.tools
        self._show_all = not params.skip_special_tokens
        self.parses_calls = tools is not None and tools.choice != "none"

        self.stops: SpecialStops | None = None  # if any stop string names a token that is not shown
        if params.stop and not self._show_all:
            stops = SpecialStops(params.stop, tokenizer)
            self.stops = stops if stops.originals else None

        self.reasoning_opener: str | None = None  # if the answer begins inside reasoning
        chat = request.prompts[0]
        # A grammar holds from the first token, so it leaves no room for reasoning, whatever the prompt has opened.
        if tools and tools.choice == "auto" and params.constraint is None and isinstance(chat, Chat):
            self.reasoning_opener = opened_by_prompt(chat, first_prompt, tokenizer)

    def is_shown(self, name: str) -> bool:
        """The markers of a tool call are always given to its parser, which returns them if no call follows."""
        return self._show_all or (self.parses_calls and name in MARKERS)
