"""What the special tokens in an answer mean to its request. Most mean nothing, and are left out of the text."""

from lorafleet_router.request import Request
from lorafleet_router.text.answer.markers import CALL_MARKERS
from lorafleet_router.text.stops import SpecialStops
from lorafleet_router.text.tokenizer import Tokenizer


class SpecialTokens:
    """Worked out once for a request, and shared by its choices."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        params = request.params
        tools = request.tools
        self._show_all = not params.skip_special_tokens
        self.parses_calls = tools is not None and tools.choice != "none"

        self.stops: SpecialStops | None = None  # if any stop string names a token that is not shown
        if params.stop and not self._show_all:
            stops = SpecialStops(params.stop, tokenizer)
            self.stops = stops if stops.originals else None

    def is_shown(self, name: str) -> bool:
        """The markers of a tool call are always given to its parser, which returns them if no call follows."""
        return self._show_all or (self.parses_calls and name in CALL_MARKERS)
