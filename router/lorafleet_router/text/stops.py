"""Finds stop strings in text that arrives in pieces."""


class Stops:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self.held = ""  # the end of the text, for as long as it could be the start of a stop string

    def push(self, text: str, ahead: str = "") -> tuple[str, bool]:
        """The text that can be released, and whether a stop string follows it.

        `ahead` is text that would follow if no more tokens came; it counts only if it completes a stop string.
        """
        text = self.held + text
        whole = text + ahead
        if found := [at for stop in self._stops if (at := whole.find(stop)) >= 0]:
            self.held = ""
            return whole[: min(found)], True
        cut = min(_possible_start(text, stop) for stop in self._stops)
        self.held = text[cut:]
        return text[:cut], False


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
