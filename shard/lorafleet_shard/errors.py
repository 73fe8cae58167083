"""Failures that the user can mend. Their messages are shown as they are, with no traceback."""


class ModelError(Exception):
    """The model cannot be served, or not with these settings."""


class AdapterError(Exception):
    """The adapter cannot be served."""


class SourceError(Exception):
    """A source cannot supply an adapter's files for now; the adapter itself may be fine."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # the seconds until it is worth asking again


class AdapterNotFoundError(AdapterError):
    """No source has an adapter of this name."""


class FilesChangedError(AdapterError):
    """An adapter's files changed while they were being read."""


class DiskFullError(Exception):
    """A file does not fit into the disk of --cache-dir."""

    def __init__(self, lacking_bytes: int) -> None:
        super().__init__(f"the disk of --cache-dir is full, and lacks {lacking_bytes:,} bytes")
        self.lacking_bytes = lacking_bytes
