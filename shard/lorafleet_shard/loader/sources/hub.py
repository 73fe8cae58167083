"""Adapters on the Hugging Face Hub, named `org/name` or `org/name@revision`.

The Hub allows an account some hundreds of calls in five minutes, so every answer is used for as long as it can be.
"""

import contextlib
import math
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from cachetools import LRUCache, TTLCache
from huggingface_hub import HfApi, ModelInfo, constants, errors, get_session, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars
from tenacity import retry, retry_if_not_exception_type, stop_after_attempt

from lorafleet_shard.errors import AdapterError, DiskFullError, SourceError
from lorafleet_shard.loader.disk_space import DISK_FULL, lacking_bytes
from lorafleet_shard.loader.sources import CONFIG, FILES, Snapshot, folders

PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"  # of a name, between slashes
NAME = re.compile(rf"(?P<repo>{PART}/{PART})(?:@(?P<revision>{PART}(?:/{PART}){{0,3}}))?")
TIMEOUT = 10  # seconds
ATTEMPTS = 2
TRUST_SECONDS = 60  # before a branch or a tag is looked up again
MISSING_SECONDS = 30  # for which a name that is missing or forbidden is not looked up again
FAILURE_SECONDS = 10  # before a known adapter is looked up again after the Hub has failed
DEFAULT_RESET_SECONDS = 60  # if a 429 does not say when the rate limit ends
REMEMBERED_NAMES = 16384
FORBIDDEN = (
    "its repository on the Hugging Face Hub is gated, or closed to this server; "
    "accept its terms there with the account of the server's HF_TOKEN"
)


class _RateLimitedError(Exception):
    """The Hub has answered 429."""

    def __init__(self, reset_seconds: int) -> None:
        super().__init__()
        self.reset_seconds = reset_seconds


class HubSource:
    """The `Source` for the Hub. It cannot list names."""

    def __init__(self, scratch: Path) -> None:
        disable_progress_bars()
        self._scratch = scratch
        self._limited_until = 0.0  # on the wall clock; the limit is the account's, so it holds for every name
        self._lock = threading.Lock()  # for the three caches, which are by name
        self._commits = LRUCache[str, Snapshot](REMEMBERED_NAMES)
        self._missing = TTLCache[str, bool](REMEMBERED_NAMES, ttl=MISSING_SECONDS)
        self._forbidden = TTLCache[str, bool](REMEMBERED_NAMES, ttl=MISSING_SECONDS)

    def look(self, name: str) -> Snapshot | None:
        if not (match := NAME.fullmatch(name)):
            return None
        repo, revision = match["repo"], match["revision"]
        if constants.HF_HUB_OFFLINE:
            return _look_in_cache(repo, revision)
        with self._lock:
            if name in self._forbidden:
                raise AdapterError(FORBIDDEN)
            if name in self._missing or name in self._commits:
                return self._commits.get(name)
        with self._calling_hub(name):
            info = _model_info(repo, revision)
        snapshot = self._snapshot(name, repo, info) if info else None
        with self._lock:
            if not (info and snapshot and snapshot.is_adapter):
                self._missing[name] = True
            elif revision == info.sha:  # a commit never changes
                snapshot = self._commits[name] = replace(snapshot, trust_seconds=math.inf)
        return snapshot

    def names(self, limit: int = 0) -> Sequence[str]:
        return ()

    def _snapshot(self, name: str, repo: str, info: ModelInfo) -> Snapshot:
        commit = str(info.sha)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if file.rfilename in FILES}
        return Snapshot(
            sizes=sizes,
            stamp=commit,
            read=lambda file: self._read(name, repo, commit, file, sizes[file]),
            trust_seconds=TRUST_SECONDS,
            remote=True,
        )

    def _read(self, name: str, repo: str, commit: str, file: str, size: int) -> bytes:
        """A file that the Hub's cache lacks goes to a temporary folder, so that only the packed file stays on disk."""
        cached = try_to_load_from_cache(repo, file, revision=commit)
        if isinstance(cached, str):
            with contextlib.suppress(OSError):
                return Path(cached).read_bytes()
        if lacking := lacking_bytes(self._scratch, size):
            raise DiskFullError(lacking)
        with self._calling_hub(name, download_bytes=size), tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            path = hf_hub_download(repo, file, revision=commit, cache_dir=folder, etag_timeout=TIMEOUT)
            return Path(path).read_bytes()

    @contextlib.contextmanager
    def _calling_hub(self, name: str, download_bytes: int = 0) -> Iterator[None]:
        """Keeps to the rate limit, and turns the block's errors into ours. Their own text is never quoted."""
        if time.time() < self._limited_until:
            raise self._rate_limit_error()
        hooks = get_session().event_hooks["response"]  # the library makes a new session after some errors
        if _raise_if_rate_limited not in hooks:
            hooks.append(_raise_if_rate_limited)
        try:
            yield
        except _RateLimitedError as error:
            self._limited_until = time.time() + error.reset_seconds
            raise self._rate_limit_error() from None
        except Exception as error:  # the Hub's own errors and its HTTP library's have no common type
            if getattr(error, "errno", None) in DISK_FULL:
                raise DiskFullError(download_bytes) from None
            status = _status(error) or _status(error.__cause__)
            if isinstance(error, errors.GatedRepoError) or status == HTTPStatus.FORBIDDEN:
                with self._lock:
                    self._forbidden[name] = True
                raise AdapterError(FORBIDDEN) from None
            message = f"the Hugging Face Hub failed: {status or type(error).__name__}"
            raise SourceError(message, retry_after=FAILURE_SECONDS) from None

    def _rate_limit_error(self) -> SourceError:
        until = time.strftime("%H:%M:%S UTC", time.gmtime(self._limited_until))
        message = f"the Hugging Face Hub's rate limit is used up until {until}; an HF_TOKEN or a paid plan raises it"
        return SourceError(message, retry_after=max(1, math.ceil(self._limited_until - time.time())))


def _look_in_cache(repo: str, revision: str | None) -> Snapshot | None:
    """The adapter as `hf download` left it in the Hub's cache, which has a folder for each commit."""
    with contextlib.suppress(errors.HFValidationError):
        config = try_to_load_from_cache(repo, CONFIG, revision=revision)
        if isinstance(config, str):
            return folders.NamedFolders({repo: str(Path(config).parent)}).look(repo)
    return None


@retry(
    retry=retry_if_not_exception_type((_RateLimitedError, errors.GatedRepoError)),
    stop=stop_after_attempt(ATTEMPTS),
    reraise=True,
)
def _model_info(repo: str, revision: str | None) -> ModelInfo | None:
    """None if the Hub has no such repository or revision."""
    try:
        return HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT)
    except errors.GatedRepoError:  # which is a kind of RepositoryNotFoundError
        raise
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        return None


def _raise_if_rate_limited(response: Any) -> None:
    """Sees each response before the Hub's library does, which would sleep through the limit in a download."""
    if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return
    if limit := parse_ratelimit_headers(response.headers):
        raise _RateLimitedError(limit.reset_in_seconds)
    retry_after = response.headers.get("Retry-After", "")
    raise _RateLimitedError(int(retry_after) if retry_after.isdecimal() else DEFAULT_RESET_SECONDS)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
