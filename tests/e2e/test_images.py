"""Images through the openai client and real processes, on a tiny checkpoint."""

import base64
import io
import json

import openai
import pytest
from PIL import ExifTags, Image

from tests.gateway.batches.batch_files import has_ended, results, submit, wait_for
from tests.harness.fleet import kill, open_fleet
from tests.harness.stack import Stack
from tests.pictures import SMOLVLM, data_url, disc, picture, saved, write_vlm

QUESTION = "What is this?"
SMALL = ("--threads", 1, "--kv-cache-memory", 2**25)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(write_vlm(tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint):
    with Stack(tmp_path_factory.mktemp("images"), model=checkpoint) as stack:
        stack.serve(*SMALL)
        yield stack


def body_of(stack, data, question=QUESTION, **fields):
    image = {"type": "image_url", "image_url": {"url": data_url(data)}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    usual = {"max_tokens": 6, "temperature": 0, "logprobs": True}
    return {"model": stack.model, "messages": messages, **usual | fields}


def ask(stack, data, question=QUESTION, **fields):
    return stack.client.chat.completions.create(**body_of(stack, data, question, **fields))


def scores(reply):
    return [(each.token, each.logprob) for each in reply.choices[0].logprobs.content]


def test_every_protocol_gives_the_same_answer(server):
    chat = ask(server, data := saved(picture(1)))
    expected = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert chat.usage.prompt_tokens > 80

    upload = server.client.files.create(file=data, purpose="vision")
    for source in ({"image_url": data_url(data)}, {"file_id": upload.id}):
        parts = [{"type": "input_image", **source}, {"type": "input_text", "text": QUESTION}]
        response = server.client.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=6, temperature=0
        )
        assert (response.output_text, response.usage.input_tokens) == expected

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 6, "temperature": 0}
    [said] = server.http.post("/v1/messages", json=body).json()["content"]
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()
    assert (said["text"], counted["input_tokens"]) == expected


def test_a_second_question_is_a_hit_and_another_picture_of_its_size_is_not(server):
    data, other = saved(picture(2)), saved(picture(3))
    tokens = server.http.post("/tokenize", json=body_of(server, data)).json()["tokens"]
    image_token = max(tokens, key=tokens.count)
    places = [place for place, token in enumerate(tokens) if token == image_token]

    first, second = ask(server, data), ask(server, data, "Which colours has it?")
    assert first.usage.prompt_tokens_details.cached_tokens <= places[0]
    assert second.usage.prompt_tokens_details.cached_tokens > places[-1]
    cold = ask(server, data, "Which colours has it?", extra_body={"cache_salt": "cold"})
    assert (cold.usage.prompt_tokens_details.cached_tokens, scores(cold)) == (0, scores(second))

    another = ask(server, other)
    assert another.usage.prompt_tokens == first.usage.prompt_tokens
    assert another.usage.prompt_tokens_details.cached_tokens <= places[0]
    assert scores(another) != scores(first)


def photos():
    """Each file, and the clean picture that it shows."""
    clean, exif = picture(4), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = saved(clean.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    yield sideways, Image.open(io.BytesIO(sideways)).transpose(Image.Transpose.ROTATE_270)
    clear, on_white = clean.convert("RGBA"), clean.copy()
    clear.paste((9, 9, 9, 0), (0, 0, 48, 64))
    on_white.paste("white", (0, 0, 48, 64))
    yield saved(clear), on_white
    yield saved(clean, "WEBP", lossless=True), clean
    for mode in ("L", "CMYK"):
        data = saved(clean.convert(mode), "JPEG")
        yield data, Image.open(io.BytesIO(data)).convert("RGB")


def test_photos_as_people_have_them_give_the_clean_pictures_answer(server):
    pairs = [[scores(ask(server, x)) for x in (data, saved(clean))] for data, clean in photos()]
    assert [of_photo for of_photo, _ in pairs] == [of_clean for _, of_clean in pairs]
    assert len({tuple(of_photo) for of_photo, _ in pairs}) == len(pairs)


def test_a_broken_picture_fails_alone_in_a_request_and_in_a_batch(server):
    files = [saved(picture(5)), saved(picture(6), "JPEG")[:700], saved(picture(7)), b"<html>"]
    with pytest.raises(openai.BadRequestError, match="truncated") as raised:
        ask(server, files[1])
    assert raised.value.param == "messages[0].content[0]"

    lines = [{"custom_id": str(i), "body": body_of(server, data)} for i, data in enumerate(files)]
    batch = submit(server.client, "\n".join(map(json.dumps, lines)), "/v1/chat/completions")
    batch = wait_for(server.client, batch, has_ended)
    failed = results(server.client, batch.error_file_id)
    assert {x["custom_id"]: x["response"]["status_code"] for x in failed} == {"1": 400, "3": 400}
    answered = results(server.client, batch.output_file_id)
    assert len(answered) == 2
    for line in answered:
        reply = openai.types.chat.ChatCompletion(**line["response"]["body"])
        assert scores(reply) == scores(ask(server, files[int(line["custom_id"])]))


@pytest.mark.slow
def test_a_stream_about_a_picture_survives_its_workers_death(tmp_path, checkpoint):
    env = {"STANCHION_THREADS": "1", "STANCHION_KV_CACHE_MEMORY": str(2**25)}
    with open_fleet(tmp_path, env) as fleet:
        fleet.model = checkpoint
        [worker] = fleet.ensure().alive("worker")
        data = saved(Image.effect_noise((1200, 900), 90))  # more than one message of NATS holds
        fields = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
        chunks = ask(fleet, data, stream=True, **fields)
        begun = [next(chunks) for _ in range(3)]
        kill(worker)
        fleet.launch("worker")
        # Nor is a picture lost that is sent while no worker can read it.
        assert ask(fleet, saved(picture(8))).choices[0].finish_reason
        parts = [chunk for chunk in (*begun, *chunks) if chunk.choices[0].logprobs]
        assert fleet.metric("stanchion_failovers_total", reason="worker_lost") == 1
        assert [x for part in parts for x in scores(part)] == scores(ask(fleet, data, **fields))


@pytest.mark.slow
def test_a_real_model_sees_the_picture_and_chats_without_one(tmp_path):
    with Stack(tmp_path, model=SMOLVLM) as stack:
        one_tile = '{"size": {"longest_edge": 512}}'
        stack.serve("--mm-processor-kwargs", one_tile, "--kv-cache-memory", 2**27, "--threads", 1)
        for colour in ("red", "blue"):
            reply = ask(stack, saved(disc(colour)), "What colour is the circle?", max_tokens=12)
            assert colour in reply.choices[0].message.content.lower()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = stack.client.chat.completions.create(
            model=SMOLVLM, messages=messages, max_tokens=12, temperature=0
        )
        assert "Paris" in reply.choices[0].message.content
