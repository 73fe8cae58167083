"""Checks a download from S3 in the cases that boto3 leaves out: objects with only an ETag, and multipart uploads."""

import base64
import hashlib
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

Hash = Callable[[bytes | memoryview], bytes]
Response = Mapping[str, Any]  # of GetObject

HASHES: dict[str, Hash] = {  # by the field of a response that has the checksum
    "ChecksumCRC32": lambda data: zlib.crc32(data).to_bytes(4, "big"),
    "ChecksumSHA1": lambda data: hashlib.sha1(data, usedforsecurity=False).digest(),
    "ChecksumSHA256": lambda data: hashlib.sha256(data).digest(),
}
# After a multipart upload, a checksum is the hash of the parts' hashes, and ends in the number of parts.
COMPOSITE = re.compile(r"(?P<digest>[A-Za-z0-9+/]+=*)-(?P<parts>[1-9]\d*)")
MD5_ETAG = re.compile(r'"?(?P<digest>[0-9A-Fa-f]{32})(-(?P<parts>[1-9]\d*))?"?')


class Checksum(NamedTuple):
    """What an object's bytes must hash to."""

    hash: Hash
    digest: bytes
    parts: int  # 0 if it is a hash of the whole object
    is_etag: bool = False  # then it may only look like a checksum

    def matches(self, data: bytes, describe_part: Callable[[int], Response]) -> bool | None:
        """`describe_part` takes a part's number. Returns None if the store does not tell the parts' sizes."""
        if not self.parts:
            return self.hash(data) == self.digest
        if self.parts == 1:
            return self._of_parts(data, [len(data)]) == self.digest
        first = describe_part(1)
        if first.get("PartsCount") != self.parts:
            return None
        # Uploaders nearly always make parts of one size, so the others are asked about only if that guess fails.
        if self._of_parts(data, [first["ContentLength"]] * (self.parts - 1) + [len(data)]) == self.digest:
            return True
        sizes = [describe_part(number).get("ContentLength", 0) for number in range(1, self.parts + 1)]
        if sum(sizes) != len(data):
            return None
        return self._of_parts(data, sizes) == self.digest

    def _of_parts(self, data: bytes, sizes: Sequence[int]) -> bytes:
        bounds = pairwise(accumulate(sizes, initial=0))
        return self.hash(b"".join(self.hash(memoryview(data)[start:end]) for start, end in bounds))


class EtagEvidence:
    """What the downloads of one adapter's files show about whether their ETags are checksums.

    Some gateways and encrypted stores make ETags that look like MD5s and are none. There, no file matches its ETag,
    and a second download gives the very same bytes. Damage either differs between downloads, or spares another file.
    """

    def __init__(self) -> None:
        self.has_match = False  # one of the files matches its ETag, so all must
        self.excused_key = ""  # an object that has passed although it does not
        self._mismatches: set[tuple[str, bytes]] = set()  # the key and the hash of each such download

    def excuses(self, key: str, data: bytes) -> bool:
        """Records a download that does not match its ETag. Returns whether it counts as intact all the same."""
        download = (key, hashlib.sha256(data).digest())
        if self.has_match or download not in self._mismatches:
            self._mismatches.add(download)
            return False
        self.excused_key = key
        return True


def find_checksum(response: Response, bucket: str) -> Checksum | None:
    """None if the object has no checksum that can be worked out here."""
    for field, hash in HASHES.items():
        if match := COMPOSITE.fullmatch(response.get(field, "")):
            return Checksum(hash, base64.b64decode(match["digest"]), int(match["parts"]))
    # With any key but S3's own, and in a directory bucket, an ETag looks like an MD5 but is none.
    has_own_key = response.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in response
    match = MD5_ETAG.fullmatch(response.get("ETag", ""))
    if not match or has_own_key or bucket.endswith("--x-s3"):
        return None
    return Checksum(_md5, bytes.fromhex(match["digest"]), int(match["parts"] or 0), is_etag=True)


def _md5(data: bytes | memoryview) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
