"""The log's thread, and what is printed instead of logged."""

import json
import logging
import os
import sys

from lorafleet_router.config import Settings
from lorafleet_router.telemetry.logs import LogHandler


def test_no_line_is_lost_when_every_open_request_ends_before_the_reader_has_a_turn():
    read, write = os.pipe()
    log = LogHandler(write)
    lines = [f"{number:<500}" for number in range(Settings.max_concurrent_requests)]
    for line in lines:
        log.emit(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))
    assert log.dropped == 0
    with os.fdopen(read) as reader, os.fdopen(write):
        assert [reader.readline()[:-1] for _ in lines] == lines


def test_what_is_printed_in_pieces_becomes_one_json_line(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        log = LogHandler(file.fileno())
        with log.in_format("json"):
            print("Rate", 'limited: "é\udc80"', file=sys.stderr)
        log.flush()
    line = json.loads((tmp_path / "log").read_text())
    assert (line["source"], line["message"]) == ("router", 'Rate limited: "é\\udc80"')
