"""Tells a model's reasoning from the rest of its answer, by the markers around it, such as <think> and </think>.

Reasoning may begin anywhere in an answer, or in the prompt, since many chat templates end with the opening marker. If
it is never closed, it lasts to the answer's end.
"""

from collections.abc import Sequence

from lorafleet_router.request import Chat
from lorafleet_router.text.tokenizer import Tokenizer

# The marker that closes reasoning, by the one that opens it.
CLOSERS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM and most others
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
}
OPENERS = tuple(CLOSERS)
REASONING_MARKERS = (*OPENERS, *CLOSERS.values())
LONGEST_MARKER = max(map(len, REASONING_MARKERS))
GENERATION_PROMPT_TOKENS = 64  # more than any template writes to open the assistant's turn


class ReasoningTracker:
    """Follows a text character by character, and knows whether its end lies inside reasoning."""

    def __init__(self, opener: str | None = None) -> None:
        """`opener` is the marker of reasoning that is already open."""
        self._closer = CLOSERS[opener] if opener else None
        self._recent = ""  # the last characters, enough for any marker

    @property
    def is_open(self) -> bool:
        return self._closer is not None

    def push(self, piece: str) -> bool:
        """Takes one character, or one whole marker. Returns whether that opened or closed reasoning."""
        self._recent = (self._recent + piece)[-LONGEST_MARKER:]
        if self._closer is None and self._recent.endswith(OPENERS):
            self._closer = next(closer for opener, closer in CLOSERS.items() if self._recent.endswith(opener))
            return True
        if self._closer is not None and self._recent.endswith(self._closer):
            self._closer = None
            return True
        return False


def opened_by_prompt(chat: Chat, prompt: Sequence[int], tokenizer: Tokenizer) -> str | None:
    """The marker of the reasoning that this chat's prompt leaves open, if it does.

    Only the template or an unfinished message of the assistant's can open it. A user who mentions a marker does not.
    """
    tail = prompt if chat.continues else prompt[-GENERATION_PROMPT_TOKENS:]
    text = tokenizer.decode(list(_last_turn(tail, tokenizer)), continues=True, special=True)
    opener = max(OPENERS, key=text.rfind)
    if text.rfind(opener) <= text.rfind(CLOSERS[opener]):  # it is closed, or both are absent
        return None
    if chat.continues or text.rstrip().endswith(opener):
        return opener
    # The template may have begun the reasoning with words of its own. But one without special tokens between its turns
    # also leaves the end of the conversation in `text`.
    mentioned = any(opener in str(message) for message in chat.messages if message["role"] != "assistant")
    return None if mentioned else opener


def _last_turn(tokens: Sequence[int], tokenizer: Tokenizer) -> Sequence[int]:
    """The tokens after the last special one that is no marker of reasoning."""
    for position in reversed(range(len(tokens))):
        token = tokens[position]
        if tokenizer.is_special(token) and tokenizer.token_text(token) not in REASONING_MARKERS:
            return tokens[position + 1 :]
    return tokens
