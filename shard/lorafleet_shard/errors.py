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


class IncompleteAdapterError(AdapterError):
    """One of the adapter's files is missing or cut off, as it would be in the middle of a copy."""


class StillWrittenError(SourceError):
    """An adapter's files are being written, so they may not belong together."""

    def __init__(self, sign: str = "they keep changing") -> None:
        super().__init__(f"its files are still being written ({sign}); try again when that is over")


class DiskFullError(Exception):
    """A file does not fit into the disk of --cache-dir."""

    def __init__(self, lacking_bytes: int) -> None:
        super().__init__(f"the disk of --cache-dir is full, and lacks {lacking_bytes:,} bytes")
        self.lacking_bytes = lacking_bytes
