"""Finds stop strings in text that arrives in pieces."""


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


def _possible_start(text: str, stop: str) -> int:
    """Where the text's end begins to spell the stop string; or its length, if it does not."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
