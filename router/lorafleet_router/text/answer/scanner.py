"""Lets a parser read text that arrives in pieces as if it were whole.

The parser is a generator. It calls the scanner's methods with `yield from`, and is suspended whenever the text so far
leaves a question open. So the pieces make no difference to the result. Every pattern has a bounded length, which bounds
the text that is read twice, and keeps parsing linear. No match of a pattern may be the start of a longer one.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

from lorafleet_router.text.answer.markers import HIDDEN_MARKERS
from lorafleet_router.text.stops import PLACEHOLDERS, WITHOUT_PLACEHOLDERS

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]
Pattern: TypeAlias = regex.Pattern[str]
Match: TypeAlias = regex.Match[str]

# A marker that is a special token has no text, so a placeholder stands for it, as it does for the stop strings.
PLACEHOLDER_OF = dict(zip(HIDDEN_MARKERS, map(chr, PLACEHOLDERS), strict=False))
SPELLED_OUT = str.maketrans({placeholder: marker for marker, placeholder in PLACEHOLDER_OF.items()})
GAP = r"\s{0,64}+"  # the white space that may stand between markers
NEVER = "(?!)"


def any_of(*markers: str) -> str:
    """A pattern for these markers, spelled out or as placeholders."""
    forms = [*map(regex.escape, markers), *(PLACEHOLDER_OF[marker] for marker in markers if marker in PLACEHOLDER_OF)]
    return f"(?:{'|'.join(forms) or NEVER})"


class Scanner:
    """A position in a growing text. It keeps only what has not been read yet."""

    def __init__(self) -> None:
        self.spells_markers = False  # whether a placeholder is written as its marker, or left out
        self._text = ""
        self._position = 0
        self._has_ended = False

    def feed(self, text: str, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_ended = last

    def visible(self, text: str) -> str:
        """The text without placeholders."""
        if text.isascii():
            return text
        return text.translate(SPELLED_OUT if self.spells_markers else WITHOUT_PLACEHOLDERS)

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Reads past the pattern, if it comes next."""
        while (found := pattern.match(self._text, self._position, partial=not self._has_ended)) and found.partial:
            yield
        if found:
            self._position = found.end()
        return found

    def until(self, pattern: Pattern, write: Write) -> Reading[Match | None]:
        """Writes the text before the pattern as it comes, and reads past the pattern. None if the text ends first."""
        while True:
            found = pattern.search(self._text, self._position, partial=not self._has_ended)
            end = found.start() if found else len(self._text)
            if end > self._position:
                write(self.visible(self._text[self._position : end]))
                self._position = end
            if found and not found.partial:
                self._position = found.end()
                return found
            if self._has_ended:
                return None
            yield

    def collect(self, pattern: Pattern) -> Reading[str | None]:
        """As `until`, but returns the text before the pattern."""
        pieces: list[str] = []
        found = yield from self.until(pattern, pieces.append)
        return "".join(pieces) if found else None

    def skip(self, characters: str) -> Reading[None]:
        """Reads past any run of these characters."""
        while True:
            while self._position < len(self._text) and self._text[self._position] in characters:
                self._position += 1
            if self._position < len(self._text) or self._has_ended:
                return
            yield
