"""The manual says what the code does. Run as a program, this rewrites the tables of flags."""

import re
from pathlib import Path

from lorafleet.cli import SETTINGS, describe
from lorafleet.cli.lorax import flags as lorax_flags
from lorafleet_router.api.openai.requests import UNSUPPORTED, ChatBody, CompletionBody
from lorafleet_router.config import flag
from lorafleet_router.telemetry.report import CAUSES

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def own_flags():
    rows = [f"| `{flag(field.name)} {field.metadata['metavar']}` | {describe(field)} |" for field in SETTINGS]
    return ["| Flag | Meaning |", "|---|---|", *rows]


def launcher_flags():
    def rows(title, pairs):
        listed = ((", ".join(f"`--{name}`" for name in flags.split()), text) for flags, text in pairs)
        return [title, "|---|---|", *(f"| {flags} | {text[0].upper()}{text[1:]} |" for flags, text in listed)]

    return [
        *rows("| Honoured | How |", lorax_flags.HONOURED.items()),
        "",
        *rows("| Reported as not needed | Why |", map(reversed, lorax_flags.NOT_NEEDED.items())),
        "",
        *rows("| Refused | Why |", map(reversed, lorax_flags.REFUSED.items())),
    ]


TABLES = {ROOT / "docs/configuration.md": own_flags, ROOT / "docs/migrating.md": launcher_flags}


def with_current_flags(path):
    table = "\n".join(["", "", *TABLES[path](), "", ""])
    page, found = re.subn(
        r"(?s)(<!-- Written by `make docs`.*?-->).*(?=<!-- End)", lambda m: m[1] + table, path.read_text()
    )
    assert found == 1
    return page


def test_the_tables_of_flags_are_current():
    for path in TABLES:
        assert path.read_text() == with_current_flags(path), "run make docs"


def test_every_field_of_the_openai_routes_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    fields = {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, *UNSUPPORTED}
    assert [name for name in sorted(fields) if f"`{name}`" not in page] == []


def test_each_promise_names_tests_that_exist():
    tests = " ".join(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    promises = (ROOT / "docs/reliability.md").read_text().partition("## Promises")[2].partition("##")[0]
    for row in promises.strip().splitlines()[2:]:
        names = re.findall(r"`(\w+)`", row.split("|")[3])
        assert names, row
        assert [name for name in names if name not in tests] == []


def test_every_metric_is_documented(server):
    page = (ROOT / "docs/operations.md").read_text()
    names = {re.sub("_(bucket|sum|count)$", "", name) for name in server.metrics() if not name.startswith("process_")}
    assert [name for name in (*names, *CAUSES) if not re.search(f"`{name}[`{{]", page)] == []


def test_every_link_leads_somewhere():
    def leads_somewhere(page, link):
        file, _, anchor = link.partition("#")
        if not (target := page.parent / file if file else page).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text())]
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / link for page, link in links if page.name == "README.md"}


if __name__ == "__main__":
    for path in TABLES:
        path.write_text(with_current_flags(path))
