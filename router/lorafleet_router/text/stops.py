"""Finds stop strings in text that arrives in pieces."""


class StopChecker:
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
        released = len(self._tail) * self._keep
        text = self._tail + text
        whole = text + ahead
        if found := [(at + len(stop) * self._keep, stop) for stop in self._stops if (at := whole.find(stop)) >= 0]:
            self._tail, (end, stop) = "", min(found)
            return whole[released:end], stop
        cut = min(_possible_start(text, stop) for stop in self._stops)
        self._tail = text[cut:]
        return text[released:] if self._keep else text[:cut], None


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
