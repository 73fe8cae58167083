"""Adapters on the Hugging Face Hub, named `org/name` or `org/name@revision`."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, errors, hf_hub_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tenacity import retry, stop_after_attempt

from lorafleet_shard.errors import DiskFullError, SourceError
from lorafleet_shard.loader.disk_space import DISK_FULL, lacking_bytes
from lorafleet_shard.loader.sources import FILES, Snapshot

PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"  # of a name, between slashes
NAME = re.compile(rf"(?P<repo>{PART}/{PART})(?:@(?P<revision>{PART}(?:/{PART}){{0,3}}))?")
TIMEOUT = 10  # seconds
ATTEMPTS = 2
TRUST_SECONDS = 60  # the Hub limits how often it may be asked


class HubSource:
    """The `Source` for the Hub. It cannot list names."""

    def __init__(self, scratch: Path) -> None:
        disable_progress_bars()
        self._scratch = scratch

    def look(self, name: str) -> Snapshot | None:
        if not (match := NAME.fullmatch(name)):
            return None
        repo = match["repo"]
        try:
            info = _model_info(repo, match["revision"])
        except Exception as error:  # the Hub's own errors and its HTTP library's have no common type
            raise _failure(error) from None
        if info is None:
            return None

        def read(file: str) -> bytes:
            """Downloads into a temporary folder, so that the packed file is the only copy that stays on disk."""
            if lacking := lacking_bytes(self._scratch, sizes[file]):
                raise DiskFullError(lacking)
            try:
                with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                    path = hf_hub_download(repo, file, revision=info.sha, cache_dir=folder, etag_timeout=TIMEOUT)
                    return Path(path).read_bytes()
            except Exception as error:
                if getattr(error, "errno", None) in DISK_FULL:
                    raise DiskFullError(sizes[file]) from None
                raise _failure(error) from None

        sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if file.rfilename in FILES}
        return Snapshot(sizes=sizes, stamp=str(info.sha), read=read, trust_seconds=TRUST_SECONDS, remote=True)

    def names(self) -> Iterator[str]:
        return iter(())


@retry(stop=stop_after_attempt(ATTEMPTS), reraise=True)
def _model_info(repo: str, revision: str | None) -> ModelInfo | None:
    """None if the Hub has no such repository or revision."""
    try:
        return HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        return None


def _failure(error: Exception) -> SourceError:
    """Names only the HTTP status or the error's type, and quotes none of the error's own text."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return SourceError(f"the Hugging Face Hub failed: {status or type(error).__name__}")
