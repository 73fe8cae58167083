"""The pages for contributors name code that exists, and their examples work."""

import re
import sys

import pytest

from tests.support.server import ROOT, Server

PAGES = [ROOT / "CONTRIBUTING.md", ROOT / "docs/architecture.md", *sorted(ROOT.glob("docs/contributing/*.md"))]
CODE = [
    path
    for folder in ("lorafleet", "router", "shard", "proto", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".proto")
]
PROGRAMS = {"sudo", "micromamba"}  # named by the pages, and not by the code


def first_example(page):
    return re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/contributing" / page).read_text())[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_and_files_that_a_page_mentions_exist(page):
    text = page.read_text()
    examples = " ".join(re.findall(r"(?s)```.*?```", text))
    known = set(re.findall(r"\w+", examples + "".join(path.read_text() for path in CODE)))
    known |= PROGRAMS
    files = re.findall(r"`([\w/]+\.(?:py|proto))`", text)
    names = [name for name in re.findall(r"`([\w.]+)(?:\(\))?`", text) if name not in files]
    assert [name for name in names if not known.issuperset(name.split("."))] == []
    assert [file for file in files if not any(path.match(file) for path in CODE)] == []


def test_the_example_of_a_family_is_the_real_one():
    assert first_example("add-a-model-family.md") in (ROOT / "shard/lorafleet_shard/config/families.py").read_text()


@pytest.mark.slow
def test_the_example_of_a_front_end_answers_as_the_openai_route_does(tiny, tmp_path):
    (tmp_path / "example.py").write_text(first_example("add-a-front-end.md"))
    (tmp_path / "serve.py").write_text(
        "import example\n"
        "from lorafleet.cli import main\n"
        "from lorafleet_router import server\n"
        "server.HTTP_FRONT_ENDS += (example,)\n"
        "main()\n"
    )
    with Server(tiny, command=(sys.executable, tmp_path / "serve.py", "serve")) as server:
        options = {"max_tokens": 8, "seed": 1, "top_k": 5, "n": 2}
        _, expected = server.call("/v1/completions", {"model": "a", "prompt": "Hello", **options})
        answer = server.call("/continue", {"adapter": "a", "text": "Hello", **options})
        assert answer == (200, {"texts": [choice["text"] for choice in expected["choices"]]})

        status, refusal = server.call("/continue", {"text": "Hello", "top_p": 2})
        assert status == 400
        assert refusal["error"]["param"] == "top_p"
        assert "/continue" in server.call("/openapi.json")[1]["paths"]
