"""Failures that the user can mend. Their messages are shown as they are, with no traceback."""


class ModelError(Exception):
    """The model cannot be served, or not with these settings."""


class AdapterError(Exception):
    """The adapter cannot be served."""


class SourceError(Exception):
    """A remote source failed; the adapter itself may be fine."""


class AdapterNotFoundError(AdapterError):
    """No source has an adapter of this name."""
