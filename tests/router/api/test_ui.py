"""The status page, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import TinyModel, prompt
from tests.support.server import Server, body
from tests.support.tools import tool

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
TENANTS = '[[tenants]]\nname = "acme"\nkey = "acme-key"\nadapters = ["acme/*"]'
ADMIN = {"Authorization": "Bearer admin-key"}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    model = TinyModel(tmp_path_factory.mktemp("ui"), max_position_embeddings=16384)
    for name in ("acme/one", "other", "unused", MARKUP):
        model.add_adapter(name)
    model.copy_adapter("other", "wrong", peft_type="<b>BOLD</b>")
    tenants = model.folder.parent / "tenants.toml"
    tenants.write_text(TENANTS)
    with Server(model, "--tenants", tenants, "--admin-key", "admin-key") as server:
        yield server


@pytest.fixture
def page(browser, server):
    """It must raise no error, break no rule of its policy, and ask nothing of any other server."""
    page = browser.new_page()
    problems = []
    urls = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{server.url}/ui")
    yield page
    page.close()
    assert problems == []
    assert [url for url in urls if not url.startswith(server.url) or "-key" in url] == []


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.get_by_text("Use key").click()


def cells(page, name):
    return page.locator("#adapters tr", has=page.get_by_text(name, exact=True)).locator("td")


def suggestions(page):
    expect(page.get_by_label("Model 1")).to_have_value("base")
    return [option.get_attribute("value") for option in page.locator("#names option").all()]


def test_each_key_sees_only_what_it_may(page, server):
    expect(page.get_by_role("status")).to_have_text("This server needs a key")
    sign_in(page, "guess")
    expect(page.get_by_role("status")).to_have_text("That key is not valid")
    expect(page.locator("main")).to_be_hidden()
    sign_in(page, "admin-key")
    assert "other" in suggestions(page)
    sign_in(page, "acme-key")
    assert suggestions(page) == ["base", "acme/one"]
    expect(page.locator("#note")).to_contain_text("shown to the --admin-key")
    expect(page.locator("#adapters tr")).to_have_count(0)
    assert server.call("/ui/state", headers={"Authorization": "Bearer acme-key"})[1]["adapters"] is None


def test_plots_budget_and_adapters_follow_the_server_and_names_stay_text(page, server):
    sign_in(page, "admin-key")
    expect(cells(page, "unused").nth(1)).to_have_text("source")
    for name in (MARKUP, "wrong"):
        server.call("/v1/completions", body(name, prompt(9), 8), ADMIN)
    running = server.send("/v1/completions", body("other", prompt(9), 16000), ADMIN)
    expect(cells(page, "other").nth(4)).to_have_text("1")
    expect(page.locator("#plots")).to_contain_text(re.compile("generated [1-9].*running 1"))
    running.close()
    expect(cells(page, MARKUP)).to_have_text([MARKUP, "device", "8", re.compile("KiB"), "0", "0", "1", "0", ""])
    expect(cells(page, "wrong").nth(7)).to_have_text("1")
    expect(cells(page, "wrong").last).to_contain_text("<b>BOLD</b>")
    expect(page.locator("#adapters img, #adapters b")).to_have_count(0)
    for title in ("Tokens a second", "Requests", "Time to first token", "Time per token"):
        expect(page.get_by_role("img", name=title).locator("path.c0")).to_have_attribute("d", re.compile(r"^M[\d. ]+L"))
    weights = re.search(r"weights +([\d.]+) KiB", server.log)[1]
    expect(page.locator("#memory")).to_contain_text(f"Weights {float(weights):.1f} KiB")
    expect(page.locator("#limit")).to_contain_text("of 200.0 MiB")
    page.get_by_label("Filter by name").fill("<img")
    expect(page.locator("#adapters tr")).to_have_count(1)


def test_the_playground_streams_to_several_adapters_side_by_side(page, server):
    sign_in(page, "admin-key")
    suggestions(page)
    names = ["base", "acme/one", "other", "<i>absent</i>"]
    messages = [{"role": "user", "content": "the quick fox"}]
    for number, name in enumerate(names, 1):
        page.get_by_label(f"Model {number}").fill(name)
    page.get_by_label("Prompt").fill(messages[0]["content"])
    page.get_by_label("Tokens", exact=True).fill("12")
    page.get_by_text("Send").click()
    expect(page.locator(".lane small")).to_contain_text([*["tokens, the first after"] * 3, "'<i>absent</i>' does not"])
    fields = {"messages": messages, "max_tokens": 12, "temperature": 0}
    answers = [server.call("/v1/chat/completions", fields | {"model": name}, ADMIN)[1] for name in names[:3]]
    texts = [answer["choices"][0]["message"]["content"] for answer in answers]
    assert page.locator(".answer").all_text_contents() == [*texts, ""]
    assert len(set(texts)) == 3


def test_model_output_stays_text_and_stop_ends_the_work(page, server):
    """The requests are changed on their way, to make the model write markup, and then to make it go on."""
    extra = {"guided_choice": [MARKUP]}
    page.route("**/v1/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | extra))
    sign_in(page, "acme-key")
    suggestions(page)
    page.get_by_text("Send").click()
    expect(page.locator(".answer")).to_have_text([MARKUP, MARKUP, "", ""])
    expect(page.locator(".answer *")).to_have_count(0)

    extra = {"ignore_eos": True, "max_tokens": 16000}
    page.get_by_text("Send").click()
    expect(page.locator(".lane small")).to_have_text(["Streaming", "Streaming", "", ""])
    page.get_by_text("Stop", exact=True).click()
    expect(page.locator(".lane small")).to_have_text(["Stopped", "Stopped", "", ""])
    server.wait_until_idle()
