"""Finds stop strings in text that arrives in pieces."""

from lorafleet_router.text.tokenizer import Tokenizer

# A special token has no text, so a placeholder stands for it: one of Unicode's surrogates, which no text can hold.
PLACEHOLDERS = range(0xD800, 0xE000)
WITHOUT_PLACEHOLDERS = dict.fromkeys(PLACEHOLDERS)  # a table for `str.translate`
MAX_BYTES_PER_CHARACTER = 4  # and so the most tokens, too


class StopChecker:
    """Holds text back for as long as it could turn out to be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...], keep: bool = False) -> None:
        """With `keep`, the text ends after the first stop string instead of before it, so nothing need be held."""
        self._stops = stops
        self._keep = keep
        self._tail = ""  # the end of the text, for as long as it could be the start of a stop string

    @property
    def held(self) -> str:
        return "" if self._keep else self._tail

    def push(self, text: str, ahead: str = "") -> tuple[str, str | None]:
        """The text that can be released, and the stop string that ends it, if any.

        `ahead` is text that would follow if no more tokens came; it counts only if it completes a stop string.
        """
        released = len(self._tail) if self._keep else 0  # characters of the tail that have gone out already
        text = self._tail + text
        whole = text + ahead
        found = []
        for stop in self._stops:
            if (start := whole.find(stop)) >= 0:
                found.append((start + len(stop) if self._keep else start, stop))
        if found:
            end, stop = min(found)
            self._tail = ""
            return whole[released:end], stop
        cut = min(_possible_start(text, stop) for stop in self._stops)
        self._tail = text[cut:]
        return text[released:] if self._keep else text[:cut], None


class SpecialStops:
    """The stop strings that name special tokens, such as "<|im_start|>user", with a placeholder for each token."""

    def __init__(self, stops: tuple[str, ...], tokenizer: Tokenizer) -> None:
        joined = "\n".join(stops)
        ids = tokenizer.encode(joined, add_special_tokens=False, limit=MAX_BYTES_PER_CHARACTER * len(joined))
        names = {token: tokenizer.token_text(token) for token in set(ids or ()) if tokenizer.is_special(token)}
        longest_first = sorted(names, key=lambda token: len(names[token]), reverse=True)  # one name may hold another
        self.placeholders = dict(zip(longest_first, map(chr, PLACEHOLDERS), strict=False))  # by token id
        self.originals: dict[str, str] = {}  # by the same stop string with placeholders
        for stop in stops:
            marked = stop
            for token, placeholder in self.placeholders.items():
                marked = marked.replace(names[token], placeholder)
            if marked != stop:
                self.originals[marked] = stop


class SpecialStopChecker:
    """A `StopChecker` for a text that has the placeholders of `SpecialStops`. It releases none of them.

    The text passes through two checkers. The first sees the placeholders. The second sees what the client will, and so
    finds the ordinary stop strings, as well as a token's name that the model spells with other tokens.
    """

    def __init__(self, stops: tuple[str, ...], special: SpecialStops, keep: bool) -> None:
        self._originals = special.originals
        self._keep = keep
        self._marked = StopChecker(tuple(special.originals))
        self._plain = StopChecker(stops, keep)

    @property
    def held(self) -> str:
        return self._plain.held + self._marked.held.translate(WITHOUT_PLACEHOLDERS)

    def push(self, text: str, ahead: str = "") -> tuple[str, str | None]:
        text, marked_stop = self._marked.push(text, ahead)
        text = text.translate(WITHOUT_PLACEHOLDERS)
        if marked_stop is None:
            return self._plain.push(text, self._marked.held.translate(WITHOUT_PLACEHOLDERS) + ahead)
        text, earlier_stop = self._plain.push(text)
        if earlier_stop:
            return text, earlier_stop
        stop = self._originals[marked_stop]
        return text + self._plain.held + (stop if self._keep else ""), stop


def _possible_start(text: str, stop: str) -> int:
    """Where the text's end begins to spell the stop string; or its length, if it does not."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
