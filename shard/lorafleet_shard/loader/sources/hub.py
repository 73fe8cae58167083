"""Adapters on the Hugging Face Hub, named `org/name` or `org/name@revision`."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from lorafleet_shard.errors import SourceError
from lorafleet_shard.loader.sources import FILES, Snapshot

PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
NAME = re.compile(rf"(?P<repo>{PART}/{PART})(?:@(?P<revision>{PART}(?:/{PART}){{0,3}}))?")
TIMEOUT = 10
ATTEMPTS = 2
TRUST_SECONDS = 60  # the Hub limits how often it may be asked


class HubSource:
    def __init__(self, scratch: Path) -> None:
        disable_progress_bars()
        self._scratch = scratch

    def look(self, name: str, attempts: int = ATTEMPTS) -> Snapshot | None:
        if not (match := NAME.fullmatch(name)):
            return None
        repo = match["repo"]
        try:
            info = HfApi().model_info(repo, revision=match["revision"], files_metadata=True, timeout=TIMEOUT)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            return None
        except Exception as error:  # its own errors and its HTTP library's have no common type
            if attempts > 1:
                return self.look(name, attempts - 1)
            raise _failure(error) from None

        def read(file: str) -> bytes:
            """Through a folder that is removed again: the packed file is the only copy that is kept."""
            try:
                with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                    return Path(
                        hf_hub_download(repo, file, revision=info.sha, cache_dir=folder, etag_timeout=TIMEOUT)
                    ).read_bytes()
            except Exception as error:
                raise _failure(error) from None

        sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if file.rfilename in FILES}
        return Snapshot(sizes, str(info.sha), read, trust_seconds=TRUST_SECONDS)

    def names(self) -> Iterator[str]:
        return iter(())


def _failure(error: Exception) -> SourceError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return SourceError(f"the Hugging Face Hub failed: {status or type(error).__name__}")
