"""Images in every protocol, in front of a fake fleet."""

import base64
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from stanchion_gateway.keys.keyring import Key
from tests.gateway.fake_fleet import HANG, served_model
from tests.gateway.image_fleet import (
    CAT,
    DOG,
    TRAITS,
    ImageFleet,
    asking,
    data_url,
    image_model,
    image_part,
    shown,
)
from tests.gateway.serving import CHAT, HELLO, MESSAGES, RESPONSES, parse_events, serve

CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def steps_showing(*pictures):
    outputs = [{"type": "function_call_output", "call_id": "a"}] * len(pictures)
    steps = [
        (CALL, x | {"output": [input_image(y)]}) for x, y in zip(outputs, pictures, strict=True)
    ]
    return [*HELLO, *(item for step in steps for item in step)]


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    settings = {"max_image_bytes": 1000, "max_body_bytes": 100_000}
    with serve(tmp_path_factory.mktemp("images"), fleet=ImageFleet(), **settings) as gateway:
        yield gateway


@pytest.mark.parametrize(
    ("path", "field", "content"),
    [
        (CHAT, "messages", [image_part(CAT), text("or"), image_part(DOG), image_part(CAT)]),
        (RESPONSES, "input", [input_image(CAT), "or", input_image(DOG), input_image(CAT)]),
        (MESSAGES, "messages", [block(CAT), text("or"), block(DOG), block(CAT)]),
    ],
)
def test_images_keep_their_places_among_the_texts(gateway, fleet, path, field, content):
    usage = gateway.reply(path, **{field: asking(*content)})["usage"]
    expected = f"User:{shown(CAT)}or{shown(DOG)}{shown(CAT)}<end_of_utterance>\nAssistant:"
    assert gateway.last_prompt() == f"<|im_start|>{expected}"
    assert fleet.pictures == [CAT, DOG, CAT]
    [spec] = fleet.specs
    rows = [spec.prompt_ids[span.start : span.end] for span in spec.images]
    assert rows == [[TRAITS.token_id] * size for size in (3, 2, 3)]
    counted = usage.get("prompt_tokens") or usage["input_tokens"]
    assert counted + usage.get("cache_read_input_tokens", 0) == len(spec.prompt_ids)


def test_counting_tokens_counts_those_of_images(gateway, fleet):
    gateway.reply(CHAT, messages=asking("a\n", CAT, "\nb", "c"))
    assert f"User: a\n{shown(CAT)}\nb\nc<end" in gateway.last_prompt()
    tokens = gateway.reply("/tokenize", messages=asking("a\n", CAT, "\nb", "c"))["tokens"]
    assert tokens == fleet.specs[0].prompt_ids
    turns = asking(text("a\n"), block(CAT), text("\nb"), text("c"))
    counted = gateway.reply(f"{MESSAGES}/count_tokens", messages=turns)
    assert counted == {"input_tokens": len(tokens)}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": steps_showing(CAT)}),
        (CHAT, {"messages": [*HELLO, {"role": "tool", "content": [image_part(CAT)]}]}),
        (
            MESSAGES,
            {
                "messages": [
                    *HELLO,
                    {"role": "assistant", "content": [TOOL_USE]},
                    *asking({"type": "tool_result", "tool_use_id": "a", "content": [block(CAT)]}),
                ]
            },
        ),
    ],
)
def test_a_tool_may_return_an_image(gateway, fleet, path, fields):
    assert "x-stanchion-warning" not in gateway.post(path, **fields).headers
    assert f"<tool_response>{shown(CAT)}</tool_response>" in gateway.last_prompt()
    assert fleet.pictures == [CAT]


def test_a_repeated_picture_is_described_once_for_each_salt(gateway, fleet):
    digests = []
    for salt in ("a", "a", "b"):
        gateway.reply(CHAT, messages=asking(b"5 once", b"5 once"), cache_salt=salt)
        digests.append({span.digest for span in fleet.specs[0].images})
    assert fleet.described == [b"5 once"] * 2
    assert digests[0] == digests[1] != digests[2]


PICTURE = b"4 \xfb\xff\xfe?>~" * 20
ENCODED = base64.b64encode(PICTURE).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{base64.encodebytes(PICTURE).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{ENCODED.rstrip('=')}",
        f"data:image/png;base64,{ENCODED}==",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PICTURE).decode()}",
        f"data:image/png;base64,{quote(ENCODED, safe='')}",
        f"data:image/png,{quote(PICTURE)}",
        f"data:image/png,{ENCODED}",
        f"data:None;base64,{ENCODED}",
        f" DATA:;charset=utf-8;BASE64, {ENCODED}\n",
    ],
)
def test_a_data_url_is_read_as_people_write_it(gateway, fleet, monkeypatch, url):
    monkeypatch.setattr("stanchion_gateway.pipeline.data_url._PIECE", 16)
    gateway.reply(CHAT, messages=asking({"type": "image_url", "image_url": url}))
    assert fleet.pictures == [PICTURE]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        (b"broken", "invalid_value", "is no picture"),
        (b"1 " + b"x" * 999, "limit_exceeded", "--max-image-bytes"),
        (f"data:image/png;base64,{ENCODED.encode()}", "invalid_value", "decode()"),
        (f"data:image/png;base64,{ENCODED[:41]}", "invalid_value", "not valid base64"),
        (f"data:image/png;base64{ENCODED}", "invalid_value", "comma"),
        (ENCODED, "invalid_value", "data:image/png;base64,"),
        ("", "invalid_value", "no http, https or data URL"),
        ("http://me:sesame@127.0.0.1/a?sesame", "image_url_not_allowed", "--allowed-media-domains"),
    ],
)
def test_a_bad_image_is_named_and_not_quoted(gateway, source, code, words):
    error = gateway.refusal(CHAT, messages=[*HELLO, *asking("See", CAT, image_part(source))])
    assert (error["code"], error["param"]) == (code, "messages[1].content[2]")
    assert error["message"].startswith(error["param"])
    assert words in error["message"]
    assert "sesame" not in error["message"]
    assert ENCODED[:20] not in error["message"]


def test_a_field_of_the_wrong_shape_is_quoted_without_a_urls_secrets(gateway):
    part = {"type": "image_url", "image_url": ["http://me:ses@me@localhost/a?sig=1"]}
    message = gateway.refusal(CHAT, messages=asking(part))["message"]
    assert message.endswith('got ["http://localhost/a"].')


def test_a_model_without_images_gives_its_reason(gateway, fleet):
    fleet.served = served_model(why_no_images="Pillow is missing; install stanchion[images]")
    error = gateway.refusal(CHAT, messages=asking("See", CAT))
    assert (error["code"], error["param"]) == ("unsupported_parameter", "messages[0].content[1]")
    assert "install stanchion[images]" in error["message"]
    response = gateway.post(f"{MESSAGES}/count_tokens", messages=[*asking(block(CAT)), *HELLO])
    assert "reads only text" in response.headers["x-stanchion-warning"]


def test_too_many_images_are_refused_but_an_agent_loses_only_its_oldest(gateway, fleet):
    error = gateway.refusal(CHAT, messages=asking(*[b"1 refused"] * 6))
    assert (error["code"], error["param"]) == ("limit_exceeded", "messages[0].content[4]")
    pictures = [b"1 step %d" % number for number in range(6)]
    gateway.reply(RESPONSES, input=steps_showing(*pictures[:5]))
    [before] = fleet.specs
    response = gateway.post(RESPONSES, input=steps_showing(*pictures))
    assert fleet.specs[0].images[:3] == before.images
    assert "--limit-mm-per-prompt" in response.headers["x-stanchion-warning"]
    assert fleet.pictures == sorted(fleet.described) == pictures[2:]
    assert gateway.last_prompt().count("input_image was left out") == 2


def test_an_unusable_image_in_an_agents_history_becomes_a_note(gateway, fleet):
    steps = steps_showing(b"a TIFF", CAT, DOG)
    steps[-1]["output"][0]["image_url"] = "http://localhost/unlisted.png"
    response = gateway.post(RESPONSES, input=steps)
    assert fleet.pictures == [CAT]
    assert gateway.last_prompt().count("left out, because its file cannot be read") == 2
    warning = response.headers["x-stanchion-warning"]
    assert "The file is no picture" in warning
    assert "--allowed-media-domains" in warning


def test_an_image_in_a_text_part_is_not_dropped(gateway):
    response = gateway.post(CHAT, messages=asking(image_part(CAT) | text("What is it?")))
    assert response.json()["error"]["param"] == "messages[0].content[0].image_url"


def test_only_a_chat_with_images_gets_the_processors_template(gateway, fleet):
    model = image_model(assets_id="two templates")
    templates = {"default": "own {{ messages[0].content }}"}
    templates["images"] = model.assets.chat_templates["default"]
    fleet.served = model._replace(assets=replace(model.assets, chat_templates=templates))
    gateway.reply(CHAT, messages=HELLO)
    assert gateway.last_prompt().startswith("own ")
    gateway.reply(CHAT, messages=asking(CAT))
    assert fleet.pictures == [CAT]


def test_what_cannot_fit_is_refused_before_its_images_are_read(gateway, fleet):
    fleet.served = image_model(context_length=100, images=replace(TRAITS, max_per_prompt=50))
    error = gateway.refusal(CHAT, messages=asking(b"1 unread", "word " * 100))
    assert (error["code"], fleet.described) == ("context_length_exceeded", [])
    error = gateway.refusal(CHAT, messages=asking(*[b"90 big %d" % i for i in range(40)]))
    assert error["code"] == "context_length_exceeded"
    assert len(fleet.described) <= 5


def test_a_key_over_its_limit_is_refused_before_its_images_are_read(monkeypatch):
    monkeypatch.setattr("stanchion_gateway.keys.keyring.ANYONE", Key(requests_per_minute=1))
    with serve(fleet=(fleet := ImageFleet())) as gateway:
        first, second = (gateway.post(CHAT, messages=asking(picture)) for picture in (CAT, DOG))
    assert (first.status_code, second.status_code, fleet.described) == (200, 429, [CAT])
    assert second.headers["x-ratelimit-remaining-requests"] == "0"


def test_a_prompts_logprobs_are_refused_where_an_image_sees_ahead(gateway, fleet):
    assert gateway.reply(CHAT, messages=asking(CAT), prompt_logprobs=0)["prompt_logprobs"]
    fleet.served = image_model(images=replace(TRAITS, is_two_way=True))
    error = gateway.refusal(CHAT, messages=asking(CAT), prompt_logprobs=0)
    assert error["param"] == "prompt_logprobs"
    assert gateway.reply(CHAT, prompt_logprobs=0)["prompt_logprobs"]
    assert gateway.reply(CHAT, messages=asking(CAT), logprobs=True)["choices"][0]["logprobs"]


def test_truncation_keeps_an_image_whole_or_not_at_all(gateway, fleet):
    messages = asking(CAT, "and", DOG, "?")
    gateway.reply(CHAT, messages=messages)
    [whole], seen = fleet.specs, []
    for num_kept in range(1, len(whole.prompt_ids) + 1):
        response = gateway.post(CHAT, messages=messages, truncate_prompt_tokens=num_kept)
        [spec] = fleet.specs
        assert spec.prompt_ids == whole.prompt_ids[-len(spec.prompt_ids) :]
        assert num_kept - 3 < len(spec.prompt_ids) <= num_kept
        rows = [i for span in spec.images for i in range(span.start, span.end)]
        assert rows == [i for i, token in enumerate(spec.prompt_ids) if token == TRAITS.token_id]
        assert len(rows) == sum(int(picture[:1]) for picture in fleet.pictures)
        assert ("x-stanchion-warning" in response.headers) == (len(spec.images) < 2)
        seen.append(tuple(fleet.pictures))
    assert list(dict.fromkeys(seen)) == [(), (DOG,), (CAT, DOG)]


def test_old_turns_are_dropped_with_their_images(gateway, fleet):
    fleet.served = image_model(context_length=200)
    pictures, answer = [b"60 a", b"60 b", b"60 c"], {"role": "assistant", "content": "Yes"}
    turns = [turn for each in pictures for turn in (*asking(input_image(each)), answer)][:-1]
    assert gateway.refusal(RESPONSES, input=turns)["code"] == "context_length_exceeded"
    gateway.reply(RESPONSES, input=turns, truncation="auto", max_output_tokens=20)
    assert fleet.pictures == pictures[1:]


@pytest.mark.parametrize("store", [None, True])
def test_a_later_response_sees_the_earlier_ones_images(gateway, fleet, store):
    first = gateway.reply(RESPONSES, input=asking(input_image(CAT)), store=store)
    [before] = fleet.specs
    gateway.reply(RESPONSES, input=asking(input_image(DOG)), previous_response_id=first["id"])
    assert fleet.pictures == [CAT, DOG]
    assert fleet.specs[0].images[0] == before.images[0]
    [item] = gateway.http.get(f"{RESPONSES}/{first['id']}/input_items").json()["data"]
    assert item["content"] == [input_image(CAT)]


def test_an_upload_is_named_by_its_id(gateway, fleet):
    cat, big = (gateway.openai.files.create(file=x, purpose="vision") for x in (CAT, b"1" * 1001))
    assert cat.purpose == "vision"
    gateway.reply(RESPONSES, input=asking({"type": "input_image", "file_id": cat.id}))
    assert fleet.pictures == [CAT]
    for file_id, words in ((big.id, "--max-image-bytes"), ("../none", "upload it")):
        turns = asking({"type": "image", "source": {"type": "file", "file_id": file_id}})
        response = gateway.post(MESSAGES, messages=turns)
        assert (response.status_code, words in response.text) == (400, True)


def test_a_background_response_goes_on_with_the_files_that_it_began_with(tmp_path):
    first, second = ImageFleet(), ImageFleet()
    first.say("Hello", HANG)
    with serve(tmp_path, fleet=first) as gateway:
        upload = gateway.openai.files.create(file=CAT, purpose="vision")
        parts = {"type": "input_image", "file_id": upload.id}, input_image(DOG)
        queued = gateway.reply(RESPONSES, input=asking(*parts), background=True)
        assert first.is_hanging.wait(30)
        gateway.openai.files.delete(upload.id)
    with serve(tmp_path, fleet=second) as gateway:
        events = gateway.http.get(f"{RESPONSES}/{queued['id']}", params={"stream": True})
    assert parse_events(events.text)[-1]["type"] == "response.completed"
    assert second.specs == first.specs
    assert (second.pictures, second.described) == ([CAT, DOG], [])
