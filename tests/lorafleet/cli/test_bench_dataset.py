"""The files that `lorafleet bench --dataset` reads, and those that it refuses."""

import gzip
import json

import pytest

from lorafleet.cli.bench.dataset import read_dataset
from lorafleet_router.errors import StartError

TALK = {"conversations": [{"from": "human", "value": "Héllo there"}, {"from": "gpt", "value": "x" * 21}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("lines", [False, True])
def test_a_dataset_reads_however_it_was_saved(tmp_path, encoding, mark, lines):
    roles = zip(("System", "Assistant", "User", "Assistant"), ("Be brief", "Hi", "Why?", "Because"), strict=True)
    records = [TALK, {"messages": [{"role": role, "content": text} for role, text in roles]}, {"id": 3}]
    text = "\n\n".join(json.dumps(r, ensure_ascii=False) for r in records) if lines else json.dumps(records, indent=1)
    (tmp_path / "talks").write_text(mark + text + "\n", encoding, newline="\r\n")
    assert read_dataset(tmp_path / "talks") == ([("Héllo there", 6), ("Why?", 2)], 1)


TURNS = [{"role": "user", "content": "Why\tnot?"}, {"role": "assistant", "content": "Because"}]
IN_PARTS = [turn | {"content": [{"type": "image_url"}, {"type": "text", "text": turn["content"]}]} for turn in TURNS]


@pytest.mark.parametrize("record", [TURNS, {"conversation": TURNS}, {"items": TURNS}, {"messages": IN_PARTS}])
def test_a_dataset_reads_in_each_usual_shape(tmp_path, record):
    lines = (json.dumps(record) + "\n") * 2
    whole = json.dumps([record] * 2)
    for data in lines.encode(), whole.replace("\\t", "\t").encode(), gzip.compress(lines.encode()):
        (tmp_path / "talks").write_bytes(data)
        assert read_dataset(tmp_path / "talks") == ([("Why\tnot?", 2)] * 2, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no question"),
        (b'[{"a"', "neither JSON"),
        (b"\x80", "cannot read"),
        (b"7", "no question"),
        (b"PAR1\x15\x80", "is Parquet"),
        (gzip.compress(b"[]", mtime=0)[:-4], "cannot read"),
    ],
)
def test_a_useless_dataset_is_refused(tmp_path, data, message):
    (tmp_path / "talks").write_bytes(data)
    with pytest.raises(StartError, match=message):
        read_dataset(tmp_path / "talks")
