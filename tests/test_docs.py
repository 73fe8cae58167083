"""The manual says what the code does. Run as a program, this rewrites the table of flags."""

import re
from pathlib import Path

from lorafleet.cli import SETTINGS, describe
from lorafleet_router.settings import flag

ROOT = Path(__file__).parents[1]
CONFIGURATION = ROOT / "docs/configuration.md"


def with_current_flags(page):
    rows = [f"| `{flag(field.name)} {field.metadata['metavar']}` | {describe(field)} |" for field in SETTINGS]
    table = "\n".join(["", "", "| Flag | Meaning |", "|---|---|", *rows, "", ""])
    page, found = re.subn(r"(?s)(?<=from the settings\. -->).*(?=<!-- End)", lambda _: table, page)
    assert found == 1
    return page


def test_the_table_of_flags_is_current():
    assert CONFIGURATION.read_text() == with_current_flags(CONFIGURATION.read_text()), "run make docs"


def test_each_promise_names_tests_that_exist():
    tests = " ".join(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    promises = (ROOT / "docs/reliability.md").read_text().partition("## Promises")[2].partition("##")[0]
    for row in promises.strip().splitlines()[2:]:
        names = re.findall(r"`(\w+)`", row.split("|")[3])
        assert names, row
        assert [name for name in names if name not in tests] == []


def test_every_metric_is_documented(server):
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in server.metrics() if f"`{name}" not in page and not name.startswith("process_")] == []


if __name__ == "__main__":
    CONFIGURATION.write_text(with_current_flags(CONFIGURATION.read_text()))
