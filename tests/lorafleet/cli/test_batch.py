import json

import pytest

from lorafleet.cli import batch
from lorafleet_router.errors import StartError
from tests.support.server import body, free_port


def line(name, fields, url="/v1/completions"):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": fields}, ensure_ascii=False)


def results(path):
    return {result["id"]: result for result in map(json.loads, path.read_bytes().splitlines())}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_gets_one_result_and_a_bad_one_stops_nothing(server, tmp_path, encoding, newline):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    lines = [line("é\u2028", body("a", "Ça", 5)), "", line("chat", chat, "/v1/chat/completions"), "{cut", "[1]"]
    lines += [
        line("chat", chat),
        line("gone", body("nobody", "Hi", 1)),
        line("x", {}, "/v1/adapters/unload"),
        line("y", 3),
    ]
    (source := tmp_path / "in").write_text("\n".join(lines), encoding, newline=newline)
    for _ in range(2):  # the second run finds nothing to do
        assert batch.run(source, tmp_path / "out", f"{server.url}/v1/", None, 3).startswith("2 succeeded and 6 failed")
        assert len((tmp_path / "out").read_bytes().splitlines()) == 8
    found = results(tmp_path / "out")
    first = found["batch_req_1"]
    assert (first["custom_id"], first["response"]["status_code"], first["error"]) == ("é\u2028", 200, None)
    assert first["response"]["body"]["choices"][0]["token_ids"] == server.tokens("a", "Ça", 5)
    assert found["batch_req_3"]["response"]["body"]["object"] == "chat.completion"
    for number, words in {4: "line 4: it is not valid JSON", 6: "same custom_id", 7: "not exist", 8: "url"}.items():
        assert words in found[f"batch_req_{number}"]["error"]["message"]


def test_what_is_not_a_lines_fault_stops_the_run_and_records_nothing(server, tmp_path):
    (source := tmp_path / "in").write_text(text := line("a", body("a", "Hi", 1)))
    (notes := tmp_path / "notes").write_text("my notes")
    (cut := tmp_path / "cut").write_bytes("é".encode("utf-16") + b"x")
    for arguments, message in [
        ((cut, tmp_path / "out", server.url), "begins as UTF-16"),
        ((source, tmp_path / "out", f"127.0.0.1:{free_port()}"), "gave no answer"),
        ((source, tmp_path / "out", f"{server.url}/wrong"), "status 404"),
        ((source, source, server.url), "same file"),
        ((source, notes, server.url), "not a batch's result"),
        ((tmp_path / "missing", tmp_path / "out", server.url), "not a file"),
    ]:
        with pytest.raises(StartError, match=message):
            batch.run(*arguments, None, 2)
    assert (source.read_text(), notes.read_text(), (tmp_path / "out").read_text()) == (text, "my notes", "")
