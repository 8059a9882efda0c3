"""The page at /, in Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import save_reciter
from tests.support.server import Server, eventually
from tests.support.templates import HERMES_CALL, template

KEY = "k3y-é"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; ' + "wide" * 60
SCRIPT = ["<think>", "Hmm", ".</think>", MARKUP[:22], MARKUP[22:50], MARKUP[50:]]
REPEAT = "Repeat three times: The old ferry leaves the north pier at seven."

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    path = os.getenv("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not (path := path or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH, or named by CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = save_reciter(
        tmp_path_factory.mktemp("page"), {"1": SCRIPT}, template(HERMES_CALL, opening="1{# </think> #}")
    )
    with Server(folder, folder, FREETOKEN_API_KEY=KEY) as server:
        yield server.wait_until_ready()


@pytest.fixture
def visit(browser):
    """Opens a page, whose `sent` lists the chats that it asks for. It must run clean and call nobody else."""
    pages, trouble = [], []

    def visit(server, **options):
        page = browser.new_page(**options)
        page.sent = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda line: "Content Security" in line.text and trouble.append(line.text))
        page.on("request", lambda each: each.url.startswith(server.url) or trouble.append(each.url))
        page.on("request", lambda each: each.method == "POST" and page.sent.append(each.post_data_json))
        page.goto(server.url)
        pages.append(page)
        return page

    yield visit
    for page in pages:
        page.close()
    assert trouble == []


def say(page, text, button="Send"):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def background(locator):
    return locator.evaluate("node => getComputedStyle(node).backgroundColor")


def test_a_chat_keeps_its_history_and_sends_the_controls(visit, server):
    page = visit(server)
    expect(page.locator("#model")).to_contain_text("SmolLM2")
    for label, value in {"System prompt": "Be brief.", "Max tokens": "6", "Top-k": "5", "Seed": "3"}.items():
        page.get_by_label(label).fill(value)
    say(page, "Hi")
    first = page.locator(".text").text_content()
    say(page, "And?")
    sent = page.sent[1]
    assert [message["content"] for message in sent["messages"]] == ["Be brief.", "Hi", first, "And?"]
    assert (sent["max_tokens"], sent["top_k"], sent["seed"], "top_p" in sent) == (6, 5, 3, False)
    page.get_by_role("button", name="New chat").click()
    say(page, "Again")
    assert len(page.sent[2]["messages"]) == 2


def test_a_comparison_shows_both_speeds_the_sources_and_that_the_texts_match(visit, server):
    page = visit(server)
    page.get_by_label("Max tokens").fill("32")
    say(page, REPEAT, "Compare")
    expect(page.locator(".verdict")).to_contain_text("The texts match, token for token")
    off, on = page.sent
    assert (off["speculation"], on["speculation"], off["seed"]) == (False, True, on["seed"])
    assert off["cache_salt"] != on["cache_salt"]

    plain, drafted = page.locator(".reply").all()
    expect(plain.locator(".figures")).to_have_text(re.compile(r"[1-9][\d.]* tok/s.*no drafts"))
    accepted = int(re.search(r"tok/s.* (\d+) of \d+ drafts", drafted.locator(".figures").text_content())[1])
    tinted = ".text span:not([data-source=target])"
    assert (plain.locator(tinted).count(), drafted.locator(tinted).count()) == (0, accepted)
    assert background(drafted.locator(tinted).first) != background(drafted.locator(".text span").first)


def answer_with(page, *events):
    """One for each chat, in place of the server's."""
    bodies = iter(events)
    page.route("**/chat/completions", lambda route: route.fulfill(body=next(bodies)))


def event(text, end="data: [DONE]\n\n"):
    timings = {"predicted_per_second": 1, "predicted_n": 1, "draft_n": 1, "draft_n_accepted": 0}
    trace = {"tokens": [{"text": text, "source": "target"}], "timings": timings}
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}, 'speculation_trace': trace}]})}\n\n{end}"


def test_it_tells_of_texts_that_differ_and_of_a_stream_that_breaks(visit, server):
    page = visit(server)
    answer_with(page, event("a"), event("b"), event("c", end=""), event("d", 'data: {"error": {"message": "<b>"}}\n\n'))
    say(page, "Hi", "Compare")
    expect(page.locator(".verdict")).to_have_text("The texts differ, from token 1.")
    for cause in ("ended before the reply", "<b>"):
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text(cause)


def test_a_comparison_that_breaks_leaves_the_answer_that_it_was_repeating(visit, server):
    page = visit(server)
    answer_with(page, event("whole"), event("part", end=""), event("next"))
    say(page, "Hi")
    say(page, "", "Compare")
    say(page, "And?")
    assert [message["content"] for message in page.sent[2]["messages"]] == ["Hi", "whole", "And?"]
    assert page.locator(".text").all_text_contents() == ["whole", "next"]


def test_figures_show_while_a_reply_is_written_and_stop_frees_the_server(visit, server):
    page = visit(server)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill("Write a very long story about a lighthouse.")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".figures")).to_contain_text("drafts accepted")
    cut_off = server.metrics()["freetoken_cut_off_tokens_total"]
    page.get_by_role("button", name="Stop").click()
    assert eventually(lambda: server.metrics()["freetoken_cut_off_tokens_total"] > cut_off)
    assert page.locator(".text").text_content()
    expect(page.locator(".figures")).to_contain_text("interrupted")
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize(("scheme", "colour"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 28)")])
def test_on_a_phone_it_asks_for_the_key_and_shows_markup_as_text(visit, keyed, scheme, colour):
    page = visit(keyed, viewport={"width": 340, "height": 640}, color_scheme=scheme)
    expect(page.get_by_label("API key")).to_be_focused()
    say(page, MARKUP)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(page.get_by_label("Message")).to_have_value(MARKUP)

    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.get_by_role("alert")).to_be_hidden()
    say(page, MARKUP, "Compare")
    assert page.locator(".text").all_text_contents() == ["".join(SCRIPT)] * 2
    assert "".join(page.locator(".reply").first.locator(".thought").all_text_contents()) == "<think>Hmm.</think>"
    assert page.locator(".asked").text_content() == MARKUP
    assert (page.locator("main img, main script").count(), page.title()) == (0, "freetoken playground")
    assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 340)")
    assert background(page.locator("body")) == colour
