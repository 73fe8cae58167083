"""The two ways in which the router says no."""


class StartError(Exception):
    """The server cannot start. The message is shown as it is, with no traceback."""


class RequestError(Exception):
    """One request fails. Every front end translates this to its own wire format."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


def quoted(text: str) -> str:
    """A user's text for a message or a log: one line, and not too long."""
    return repr(text if len(text) <= 200 else text[:200] + "...")
