"""Images in the page's chat, in Chromium."""

import base64
import json

import pytest
from playwright.sync_api import expect

from stanchion_shared.wire.messages import ImageDescribed
from tests.deploy.browser import MARKUP, PHONE, last_answer, open_page, overflowing, say, send
from tests.gateway.fake_fleet import MODEL, served_model
from tests.gateway.image_fleet import CAT, ImageFleet, layout_of
from tests.gateway.serving import serve
from tests.pictures import picture, saved

PHOTOS = [saved(picture(seed, (900, 200)), "PNG") for seed in range(3)]
_HAND_OVER = """([kind, encoded, texts]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(encoded), (each) => each.charCodeAt(0));
    data.items.add(new File([bytes], `${kind}.png`, { type: "image/png" }));
    for (const type of texts) data.setData(type, "cells");
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
    return !document.getElementById("prompt").dispatchEvent(event);
}"""


class PhotoFleet(ImageFleet):
    def cards(self, allowed=None):
        return [self.served.card, served_model(model="text").card]

    async def ask(self, choose, question, answer_type):
        return ImageDescribed(layout_of(CAT if question.data in PHOTOS else question.data))


@pytest.fixture(scope="module")
def gateway():
    with serve(fleet=PhotoFleet()) as gateway:
        yield gateway


@pytest.fixture
def page(browser, gateway):
    with open_page(browser, gateway.url, viewport=PHONE) as page:
        expect(page.locator("#model")).to_have_value(MODEL)
        yield page


def choose(page, *files, name="photo.png", kind="image/png"):
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files([{"name": name, "mimeType": kind, "buffer": data} for data in files])


def hand_over(page, kind, data, texts=()):
    """Returns whether the page took the event."""
    return page.evaluate(_HAND_OVER, [kind, base64.b64encode(data).decode(), list(texts)])


def test_chosen_pasted_and_dropped_images_are_shown_sent_and_kept(page, gateway):
    attached = page.locator("#attached img")
    choose(page, PHOTOS[0], name=MARKUP)
    expect(attached).to_have_count(1)
    for count, kind in enumerate(("paste", "drop"), 2):
        assert hand_over(page, kind, PHOTOS[count - 1])
        expect(attached).to_have_count(count)
    assert not hand_over(page, "paste", PHOTOS[0], ["text/plain", "text/html"])
    assert overflowing(page) == []
    page.get_by_role("button", name="Remove paste.png").click()
    say(page, "What are these?")
    assert gateway.fleet.pictures == [PHOTOS[0], PHOTOS[2]]
    expect(attached).to_have_count(0)
    expect(page.locator(".user img").first).to_have_attribute("alt", MARKUP)
    expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 900)
    assert overflowing(page) == []

    choose(page, PHOTOS[1])
    expect(attached).to_have_count(1)
    [only] = json.loads(send(page, ""))["messages"][-1]["content"]
    last_answer(page)
    assert (only["type"], gateway.fleet.pictures[1:]) == ("image_url", [PHOTOS[2], PHOTOS[1]])


def test_a_refused_image_comes_back_with_its_question(page):
    choose(page, b"notes", name="notes.txt", kind="text/plain")
    expect(page.locator("#chat-problem")).to_have_text("notes.txt is not an image.")
    choose(page, *[PHOTOS[0]] * 5)
    expect(page.locator("#chat-problem")).to_contain_text("at most 4 images")
    choose(page, b"broken")
    expect(page.locator("#attached img")).to_have_count(1)
    send(page, "And this?")
    expect(page.locator("#chat-problem")).to_contain_text("is no picture")
    expect(page.locator("#prompt")).to_have_value("And this?")
    expect(page.locator("#attached img")).to_have_count(1)
    expect(page.locator(".turn")).to_have_count(0)


def test_images_are_offered_only_where_the_model_takes_them(page):
    expect(page.locator("#attach")).to_be_visible()
    page.select_option("#model", "text")
    expect(page.locator("#attach")).to_be_hidden()
    assert hand_over(page, "drop", PHOTOS[0])
    expect(page.locator("#chat-problem")).to_have_text("This model takes no images.")
    expect(page.locator("#attached img")).to_have_count(0)
