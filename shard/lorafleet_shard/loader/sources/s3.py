"""Adapters under an S3 prefix. Endpoint and credentials are the operator's, found as the AWS tools find them."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lorafleet_shard.errors import FilesChangedError, SourceError
from lorafleet_shard.loader.sources import CONFIG, FILES, SETTLE_SECONDS, TOOL_TEMPLATE, Snapshot, is_safe

ATTEMPTS = 3
TRUST_SECONDS = 2  # longer than for a local folder, since each look is a request
MAX_KEY_BYTES = 900  # for an adapter's folder, which leaves room for a file's name within S3's limit of 1,024
OPTIONS = Config(
    connect_timeout=3,  # seconds
    read_timeout=10,  # seconds
    retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    max_pool_connections=32,
)


class _BrokenDownloadError(SourceError):
    """An object's body ended early. boto3 retries a failed request by itself, but not this."""


class S3Source:
    """The `Source` for an `s3://bucket/prefix`. An adapter's name is the rest of its folder's key."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".removeprefix("/")
        self._client: Any = None

    def look(self, name: str) -> Snapshot | None:
        folder = f"{self._prefix}{name}/"
        if not is_safe(name) or len(folder.encode()) > MAX_KEY_BYTES:
            return None
        listed = {entry["Key"].removeprefix(folder): entry for entry in self._list(Prefix=folder, Delimiter="/")}
        if TOOL_TEMPLATE.partition("/")[0] + "/" in listed:  # only such an adapter costs a second request
            listed |= {entry["Key"].removeprefix(folder): entry for entry in self._list(Prefix=folder + TOOL_TEMPLATE)}
        present = {file: listed[file] for file in FILES if file in listed}
        stamp = repr([(file, entry["ETag"], entry["Size"]) for file, entry in present.items()])
        # S3's times are in whole seconds, so a file may be a second newer than it seems.
        settled = all(
            abs(time.time() - entry["LastModified"].timestamp()) >= SETTLE_SECONDS + 1 for entry in present.values()
        )
        sizes = {file: entry["Size"] for file, entry in present.items()}

        def read(file: str) -> bytes:
            return self._read(folder + file, sizes[file], present[file]["ETag"])

        return Snapshot(sizes=sizes, stamp=stamp, read=read, settled=settled, trust_seconds=TRUST_SECONDS, remote=True)

    def names(self) -> Iterator[str]:
        keys = (entry["Key"].removeprefix(self._prefix).rpartition("/") for entry in self._list(Prefix=self._prefix))
        return (folder for folder, _, file in keys if file == CONFIG and is_safe(folder))

    def _list(self, **where: str) -> Iterator[Any]:
        """The objects and, with a `Delimiter`, the subfolders, which have only a key."""
        with self._s3_client() as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, **where):
                yield from page.get("Contents", ())
                yield from ({"Key": subfolder["Prefix"]} for subfolder in page.get("CommonPrefixes", ()))

    @retry(retry=retry_if_exception_type(_BrokenDownloadError), stop=stop_after_attempt(ATTEMPTS), reraise=True)
    def _read(self, key: str, size: int, etag: str) -> bytes:
        """Downloads an object that was listed with this size and ETag."""
        with self._s3_client() as client:
            body = client.get_object(Bucket=self._bucket, Key=key, IfMatch=etag)["Body"]
        with contextlib.suppress(BotoCoreError), contextlib.closing(body):
            data = bytes(body.read(size + 1))
            if len(data) >= size:
                return data
        raise _BrokenDownloadError(f"S3 failed: the download of {key.rpartition('/')[2]} broke off")

    @contextlib.contextmanager
    def _s3_client(self) -> Iterator[Any]:
        """Gives boto3's client, which is made on first use, and turns its errors into `SourceError`."""
        try:
            self._client = self._client or boto3.Session().client("s3", config=OPTIONS)
            yield self._client
        except ClientError as error:  # its text can quote the access key
            if error.response["Error"].get("Code") in ("PreconditionFailed", "NoSuchKey"):
                raise FilesChangedError("its files keep changing; try again when they are written") from None
            raise SourceError(f"S3 refused: {error.response['Error'].get('Code')}") from None
        except (BotoCoreError, ValueError) as error:
            raise SourceError(f"S3 failed: {type(error).__name__}") from None
