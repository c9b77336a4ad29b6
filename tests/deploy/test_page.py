"""The page at `/`, in Chromium, on a server that needs a key."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.deploy.browser import open_browser, say
from tests.harness.fleet import FAKE
from tests.harness.stack import Stack

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("page"), env=FAKE) as stack:
        stack.serve("--api-key", "secret", "--served-model-name", MARKUP, "--workers", 2)
        yield stack


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def locked(browser, stack):
    """The test fails if the page raises, breaks its own policy, or asks another origin."""
    page, problems, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(stack.url)
    yield page
    page.close()
    assert not problems
    assert all(url.startswith(f"{stack.url}/") and "secret" not in url for url in urls)


def enter_key(page, key):
    page.fill("#key", key)
    page.click("#key-form button")


@pytest.fixture
def page(locked):
    enter_key(locked, "secret")
    expect(locked.locator("#health")).to_have_text("serving")
    return locked


def set_schema(page, text):
    page.click("summary")
    page.fill("#schema", text)


def test_it_shows_nothing_until_it_has_the_right_key(locked):
    expect(locked.locator("#health")).to_have_text("locked")
    enter_key(locked, "wrong")
    with locked.expect_response(lambda r: "wrong" in r.request.headers.get("authorization", "")):
        pass
    expect(locked.locator("#key-form")).to_be_visible()
    assert "bold" not in locked.content()

    enter_key(locked, "secret")
    expect(locked.locator("#workers .state")).to_have_text(["ready", "ready"])
    expect(locked.locator("#key-form")).to_be_hidden()


def test_model_names_and_answers_stay_text(page):
    set_schema(page, json.dumps({"const": MARKUP}))
    answer = say(page, MARKUP)
    assert json.loads(answer.locator(".content").text_content()) == MARKUP
    expect(page.locator("#workers tr").first).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0
    assert page.title() == "Stanchion"


def test_a_second_turn_shows_its_cached_tokens_and_time_to_first_token(page):
    set_schema(page, '{"enum": ["yes", "no"]}')
    pattern = r"first token in \d+ ms · (\d+) of (\d+) prompt tokens cached"
    notes = [say(page, "Well? " * 100).locator(".note").text_content() for _ in range(2)]
    (_, first_prompt), (cached, prompt) = (map(int, re.match(pattern, n).groups()) for n in notes)
    assert first_prompt <= cached < prompt
    expect(page.locator("#hits output")).to_have_text(re.compile(r"^[1-9][\d.]*%$"))


def test_an_answer_streams_moves_the_plots_and_can_be_stopped(page):
    page.fill("#prompt", "Go on")  # the fake backend never stops by itself
    page.click("#send")
    expect(page.locator(".assistant .content")).not_to_be_empty()
    expect(page.locator("#sequences output")).to_have_text("1 / 0")
    expect(page.locator("#rate output")).to_have_text(re.compile(r"^[1-9]\d*$"))
    assert page.locator("#tiles polyline").count() == 4
    page.click("#send")
    expect(page.locator(".assistant .note")).to_have_text("stopped")
    expect(page.locator("#sequences output")).to_have_text("0 / 0")


@pytest.mark.parametrize(
    ("schema", "complaint"), [("{", "The schema is not JSON"), ('{"type": "colour"}', "colour")]
)
def test_a_bad_schema_is_explained(page, schema, complaint):
    set_schema(page, schema)
    expect(say(page, "Hello").locator(".error")).to_contain_text(complaint)
