"""The names of the adapters under an S3 prefix. Each page of a listing is billed, so a listing is kept for a while."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

SECONDS_PER_PAGE = 2  # a listing is kept so long for each of its pages, which have 1,000 keys
MAX_KEPT_SECONDS = 300
WAIT_SECONDS = 2  # if a new listing takes longer, the last one is given meanwhile


class S3Index:
    """The last listing, corrected by what requests for single adapters have found since."""

    def __init__(self, list_pages: Callable[[], Iterable[list[str]]]) -> None:
        """`list_pages` gives the adapters' names on each page."""
        self._list_pages = list_pages
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="s3-listing")
        self._listing: Future[None] | None = None  # the latest, which may be under way
        self._expires_at = -math.inf
        self._names: set[str] | None = None  # None until a listing succeeds, and after one fails
        self._sorted: Sequence[str] | None = None
        self._found_meanwhile: dict[str, bool] | None = None  # what `record` has heard during a listing

    def names(self) -> Sequence[str]:
        with self._lock:
            if not self._listing or (self._listing.done() and time.monotonic() >= self._expires_at):
                self._found_meanwhile = {}
                self._listing = self._thread.submit(self._list)
            listing = self._listing
            timeout = None if self._names is None else WAIT_SECONDS
        if wait([listing], timeout).done:
            listing.result()  # raises if it failed
        with self._lock:
            if self._sorted is None:
                self._sorted = sorted(self._names or ())
            return self._sorted

    def record(self, name: str, exists: bool) -> None:
        with self._lock:
            if self._found_meanwhile is not None:
                self._found_meanwhile[name] = exists
            self._correct(name, exists)

    def _correct(self, name: str, exists: bool) -> None:
        if self._names is not None and exists != (name in self._names):
            self._names ^= {name}
            self._sorted = None

    def _list(self) -> None:
        names = None
        try:
            pages = list(self._list_pages())
            names = {name for page in pages for name in page}
            self._expires_at = time.monotonic() + min(MAX_KEPT_SECONDS, SECONDS_PER_PAGE * len(pages))
        finally:
            with self._lock:
                self._names = names
                self._sorted = None
                for name, exists in (self._found_meanwhile or {}).items():
                    self._correct(name, exists)
                self._found_meanwhile = None
