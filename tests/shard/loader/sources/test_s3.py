"""Checksums, credentials and listings, with the real boto3 and a stand-in for S3."""

import base64
import hashlib
import itertools
import os
import threading
import zlib
from urllib.parse import parse_qs, urlsplit

import pytest

from lorafleet_shard.errors import SourceError
from lorafleet_shard.loader.sources import CONFIG, WEIGHTS, s3_index
from lorafleet_shard.loader.sources.s3 import S3Source
from lorafleet_shard.loader.sources.s3_index import S3Index
from tests.support.adapter_cache import Adapters, LoaderOnThreads, run
from tests.support.server import wait_for

DATA = b"0123456789"
DAMAGED = b"012345678!"
EQUAL_PARTS = [b"0123", b"4567", b"89"]
UNEQUAL_PARTS = [b"01", b"23456", b"789"]
KMS = {"x-amz-server-side-encryption": "aws:kms", "ETag": f'"{"0" * 32}"'}


def md5(data):
    return hashlib.md5(data).digest()


def crc32(data):
    return zlib.crc32(data).to_bytes(4, "big")


def multipart_etag(parts):
    return {"ETag": f'"{md5(b"".join(map(md5, parts))).hex()}-{len(parts)}"'}


def composite_crc32(parts):
    return {"x-amz-checksum-crc32": f"{base64.b64encode(crc32(b''.join(map(crc32, parts)))).decode()}-{len(parts)}"}


@pytest.fixture
def source(remote, tmp_path, monkeypatch):
    """Each of `remote.names` has a config and weights, which are both DATA, sent with `remote.headers`.

    `remote.damage` has, by a file's name, the bodies that its next downloads get instead.
    """

    def answer(method, path):
        query = parse_qs(urlsplit(path).query)
        if "list-type" in query:
            keys = [f"live/{name}/{file}" for name in remote.names for file in (CONFIG, WEIGHTS[0])]
            keys = [key for key in keys if key.startswith(query["prefix"][0])]
            details = f"<Size>{len(DATA)}</Size><ETag>e</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
            entries = "".join(f"<Contents><Key>{key}</Key>{details}</Contents>" for key in keys)
            return 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode(), {}
        if "partNumber" in query and not remote.parts:
            return 501, b"", {}
        if "partNumber" in query:
            return 206, remote.parts[int(query["partNumber"][0]) - 1], {"x-amz-mp-parts-count": len(remote.parts)}
        damage = remote.damage.get(path.rpartition("/")[2], iter(()))
        return 200, next(damage, DATA), remote.headers

    remote.answer = answer
    remote.names = ["one"]
    remote.damage = {}
    remote.headers = {}
    remote.parts = []
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", remote.url)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id = test\naws_secret_access_key = test\n")
    return S3Source("s3://bucket/live")


@pytest.mark.parametrize(
    ("headers", "parts"),
    [
        (KMS | {"x-amz-checksum-crc32": base64.b64encode(crc32(DATA)).decode()}, []),
        (KMS | composite_crc32(EQUAL_PARTS), EQUAL_PARTS),
        ({"ETag": f'"{md5(DATA).hex()}"', "x-amz-server-side-encryption": "AES256"}, []),
        (multipart_etag([DATA]), []),
        (multipart_etag(EQUAL_PARTS), EQUAL_PARTS),
        (multipart_etag(UNEQUAL_PARTS), UNEQUAL_PARTS),
    ],
)
def test_a_body_with_one_changed_byte_is_refused(remote, source, headers, parts):
    remote.headers = headers
    remote.parts = parts
    assert source.look("one").read(CONFIG) == DATA
    remote.damage = {CONFIG: itertools.repeat(DAMAGED)}
    for files in itertools.permutations([CONFIG, WEIGHTS[0]]):
        with pytest.raises(SourceError, match=f"{CONFIG} does not match its checksum"):
            list(map(source.look("one").read, files))


def test_an_object_whose_etag_cannot_be_worked_out_is_served(remote, source):
    for remote.headers in (KMS, {"ETag": '"0x8DB"'}, multipart_etag(EQUAL_PARTS), {}):
        assert source.look("one").read(CONFIG) == DATA


@pytest.mark.parametrize("etag", ["0" * 32, "0" * 32 + "-1"])
def test_a_store_whose_etags_only_look_like_md5_is_served_once_two_downloads_agree(remote, source, etag):
    remote.headers = {"ETag": f'"{etag}"'}
    remote.damage = {CONFIG: iter([DAMAGED])}
    assert source.look("one").read_all(100) == {CONFIG: DATA, WEIGHTS[0]: DATA}
    remote.damage = {CONFIG: iter([DAMAGED, DAMAGED[::-1]])}
    with pytest.raises(SourceError, match=f"{CONFIG} does not match its checksum"):
        source.look("one").read(CONFIG)


def test_with_the_check_switched_off_such_a_store_costs_one_download(remote, source, monkeypatch):
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
    remote.headers = {"ETag": KMS["ETag"]}
    assert source.look("one").read(CONFIG) == DATA
    assert ["list-type" in path for _, path in remote.requests] == [True, False]


def test_credentials_that_appear_late_are_found(source, tmp_path):
    (tmp_path / "credentials").rename(tmp_path / "late")
    with pytest.raises(SourceError, match="NoCredentialsError; give the server a role"):
        source.look("one")
    (tmp_path / "late").rename(tmp_path / "credentials")
    assert source.look("one").is_adapter


def test_a_listing_is_kept_and_corrected_by_lookups(remote, source, monkeypatch):
    monkeypatch.setattr(s3_index, "SECONDS_PER_PAGE", 1000)
    assert source.names() == source.names() == ["one"]
    assert len(remote.requests) == 1
    remote.names = ["two"]
    source.look("two")
    assert source.names() == ["one", "two"]
    source.look("one")
    assert source.names() == ["two"]
    assert len(remote.requests) == 3


def test_while_an_expired_listing_is_slowly_renewed_the_last_one_is_given(monkeypatch):
    monkeypatch.setattr(s3_index, "SECONDS_PER_PAGE", 0)
    monkeypatch.setattr(s3_index, "WAIT_SECONDS", 0)
    names = ["old"]
    may_list = threading.Event()
    index = S3Index(lambda: may_list.wait(60) and [names])
    may_list.set()
    assert index.names() == ["old"]
    may_list.clear()
    names = ["new"]
    assert index.names() == ["old"]
    may_list.set()
    wait_for(lambda: index.names() == ["new"])


@pytest.mark.usefixtures("source")
def test_a_cold_adapter_costs_one_listing_on_its_way_to_the_disk_cache(tiny, remote, tmp_path):
    files = {name: (tiny.adapters / "a" / name).read_bytes() for name in (CONFIG, "adapter_model.safetensors")}

    def answer(method, path):
        if "list-type" not in path:
            return 200, files[path.rpartition("/")[2]], {}
        details = "<ETag>e</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
        entries = "".join(
            f"<Contents><Key>live/a/{name}</Key><Size>{len(data)}</Size>{details}</Contents>"
            for name, data in files.items()
        )
        return 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode(), {}

    async def scenario():
        adapters = Adapters(LoaderOnThreads(tiny, "s3://bucket/live", tmp_path))
        async with adapters.hold("a") as resolved:
            assert resolved.slow_source

    remote.answer = answer
    run(scenario())
    assert ["list-type" in path for _, path in remote.requests] == [True, False, False]
