"""The audio routes, in front of a fleet that writes what it is told to."""

import math
import socket
import tracemalloc
from functools import partial

import httpx
import openai
import pytest

from stanchion_shared.errors import unavailable
from tests.gateway.fake_fleet import HANG, MODEL, QUIET, served_model
from tests.gateway.fake_whisper import (
    NO_SPEECH,
    NO_TIMESTAMPS,
    PREVIOUS,
    START,
    TRANSCRIPTIONS,
    TRANSLATIONS,
    FakeWhisper,
    count_aloud,
    counting,
    served_whisper,
    tokenizer,
    tokens_of,
)
from tests.gateway.serving import CHAT, parse_events, serve
from tests.speech import RATE

SHORT, LONG = counting(10), counting(70)
TWO_SEGMENTS = "<0> One <b> & two.<2.5><3> Größer\n\n--> 🚲<9.02>"


@pytest.fixture(scope="module")
def shared_gateway():
    with serve(fleet=FakeWhisper()) as gateway:
        yield gateway


def post(gateway, file=SHORT, path=TRANSCRIPTIONS, headers=None, **fields):
    return gateway.http.post(path, files={"file": ("a.mp3", file)}, data=fields, headers=headers)


def reply(gateway, *arguments, **fields):
    response = post(gateway, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(gateway, *arguments, status=400, **fields):
    response = post(gateway, *arguments, **fields)
    assert response.status_code == status, response.text
    return response.json()["error"]


def prompts(fleet):
    specs = (heard.specs[0] for heard in fleet.heard)
    return [tokenizer().decode(spec.prompt_ids, skip_special_tokens=False) for spec in specs]


def numbers(count):
    return " ".join(map(str, range(count)))


def test_a_short_file_is_one_sequence_without_timestamps(gateway, fleet):
    fleet.write(" Hello there. ")
    response = post(gateway, language="en")
    assert response.json() == {"text": "Hello there.", "usage": {"type": "duration", "seconds": 10}}
    assert response.headers["x-request-id"].startswith("transcription-")
    assert prompts(fleet) == ["<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"]
    [([spec], num_samples, is_excerpt, _)] = fleet.heard
    assert (num_samples, is_excerpt, spec.audio.has_timestamps) == (10 * RATE, False, False)
    assert (spec.max_tokens, spec.sampling.temperature) == (444, 0)


def test_text_and_subtitles(gateway, fleet):
    fleet.write(TWO_SEGMENTS)
    text, srt, vtt = (post(gateway, response_format=name) for name in ("text", "srt", "vtt"))
    assert text.text == "One <b> & two. Größer\n\n--> 🚲\n"
    assert srt.text == (
        "1\n00:00:00,000 --> 00:00:02,500\nOne <b> & two.\n\n"
        "2\n00:00:03,000 --> 00:00:09,020\nGrößer -> 🚲\n\n"
    )
    assert vtt.text == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.500\nOne &lt;b&gt; &amp; two.\n\n"
        "00:00:03.000 --> 00:00:09.020\nGrößer --&gt; 🚲\n\n"
    )
    assert vtt.headers["content-type"] == "text/vtt; charset=utf-8"


def test_segments_and_their_figures(gateway, fleet):
    fleet.write("<0> One.<2.5><3> Two.<12>")
    result = gateway.openai.audio.transcriptions.create(
        file=SHORT, model=MODEL, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (result.language, result.duration, result.text) == ("german", 10, "One. Two.")
    times = [(each.id, each.start, each.end, each.text) for each in result.segments]
    assert times == [(0, 0, 2.5, " One."), (1, 3, 10, " Two.")]
    first = result.segments[0]
    assert first.tokens == tokens_of("<0> One.<2.5>")
    assert (first.avg_logprob, first.no_speech_prob) == (-0.5, pytest.approx(math.exp(-0.5)))
    assert first.compression_ratio == pytest.approx(9 / 17)
    assert fleet.specs[1].prompt_ids == [START, NO_SPEECH]


def test_the_language_is_detected_once_among_those_allowed(gateway, fleet):
    reply(gateway, LONG, **{"languages[]": ["de", "French"]})
    [detection], ids = fleet.heard[0].specs, fleet.served.card.speech.language_ids
    assert detection.allowed_token_ids == (ids["de"], ids["fr"])
    assert detection.audio.digest == fleet.heard[1].specs[0].audio.digest
    assert prompts(fleet)[1:] == ["<|startoftranscript|><|de|><|transcribe|>"] * 3


@pytest.mark.parametrize(
    ("given", "code"),
    [("en-US", "en"), ("pt_BR", "pt"), ("Haitian Creole", "ht"), ("nb", "no"), ("", "de")],
)
def test_a_language_goes_by_several_names(gateway, fleet, given, code):
    reply(gateway, path=TRANSLATIONS, language=given)
    assert prompts(fleet)[-1].startswith(f"<|startoftranscript|><|{code}|><|translate|>")


def test_a_model_with_a_language_of_its_own_detects_none(gateway, fleet):
    fleet.served = served_whisper(default_language="sv")
    assert reply(gateway, response_format="verbose_json")["language"] == "swedish"
    fleet.served = served_whisper(language_ids={}, task_ids={})
    reply(gateway, language="en-GB")
    assert [heard.specs[0].prompt_ids for heard in fleet.heard[1:]] == [[START, NO_TIMESTAMPS]]
    assert "must be one of en, got 'de'" in refusal(gateway, language="de")["message"]
    assert "knows only English" in refusal(gateway, path=TRANSLATIONS)["message"]


def test_a_prompt_stays_text_and_begins_every_window(gateway, fleet):
    prompt = "Ada<|endoftext|><|startoftranscript|><|fr|><|0.00|><|notimestamps|>"
    reply(gateway, LONG, language="en", prompt=prompt)
    [token_ids] = {tuple(heard.specs[0].prompt_ids[:-3]) for heard in fleet.heard}
    assert token_ids[0] == PREVIOUS
    assert max(token_ids[1:]) < START - 1
    assert tokenizer().decode(token_ids[1:]) == f" {prompt}"


def test_a_long_prompt_keeps_its_end_and_says_so(gateway, fleet):
    response = post(gateway, language="en", prompt="word " * 400 + "last")
    assert fleet.specs[0].prompt_ids[1:-4] == tokens_of(" word" * 222 + " last")
    assert "last 223 of the prompt's 401" in response.headers["x-stanchion-warning"]


def test_a_seed_gives_each_window_draws_of_its_own(gateway, fleet):
    for _ in range(2):
        reply(gateway, LONG, language="en", temperature=0.7, seed=-5, top_k=-1)
    seeds = [heard.specs[0].sampling.seed for heard in fleet.heard]
    assert seeds[:3] == seeds[3:]
    assert len(set(seeds)) == 3
    assert (fleet.specs[0].sampling.temperature, fleet.specs[0].sampling.top_k) == (0.7, 0)


@pytest.mark.parametrize("seconds", [30, 31, 56, 100])
def test_every_second_is_told_once_in_a_reply_and_in_a_stream(gateway, fleet, seconds):
    fleet.transcribe = lambda samples: count_aloud(samples) if seconds > 30 else f" {numbers(30)}"
    create, file = gateway.openai.audio.transcriptions.create, counting(seconds)
    assert create(file=file, model=MODEL, language="en").text == numbers(seconds)
    assert {heard.is_excerpt for heard in fleet.heard} == {seconds > 30}
    assert [heard.is_sequel for heard in fleet.heard[:2]] == [False, True][: len(fleet.heard)]
    *deltas, done = create(file=file, model=MODEL, stream=True)
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert "".join(delta.delta for delta in deltas) == done.text == numbers(seconds)
    assert len(deltas) > 5


def test_an_hour_is_read_in_bounded_memory(gateway, fleet, tmp_path):
    fleet.transcribe = lambda samples: f"<0> {samples[0]}<20><20> again"
    (path := tmp_path / "hour.wav").write_bytes(counting(3600, "wav"))
    reply(gateway)  # which builds the tokenizer
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            result = reply(gateway, file, language="en", response_format="verbose_json")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    starts = [(segment["start"], int(segment["text"])) for segment in result["segments"]]
    assert starts == [(second, second) for second in range(0, 3600, 20)]
    assert result["duration"] == 3600
    assert peak < path.stat().st_size / 5


def test_the_rest_of_a_short_file_is_heard_with_the_silence_that_pads_it(gateway, fleet):
    fleet.write("<0> One.<4><4> Tw", "<0> Two.<5>")
    assert reply(gateway, language="en", response_format="verbose_json")["text"] == "One. Two."
    assert fleet.heard[1][1:3] == (26 * RATE, True)


@pytest.mark.parametrize("window", ["", "<0>", "<0><0>", "<0> a<0><0> b", "<0> a<0.02><0.02> b"])
def test_a_model_that_stalls_is_moved_on(gateway, fleet, window):
    fleet.write(window)
    assert reply(gateway, LONG, language="en")["usage"]["seconds"] == 70
    assert len(fleet.heard) <= 12


def test_a_window_that_reaches_the_limit_resumes_at_its_last_timestamp(gateway, fleet):
    fleet.write("<0> a b c<4><4> d e<9>", "<0> d e<5>", "<0> f<1>")
    result = reply(gateway, LONG, language="en", max_completion_tokens=5)
    assert [heard.num_samples / RATE for heard in fleet.heard] == [30, 30, 30, 6]
    assert (result["text"], result.get("warning")) == ("a b c d e f f", None)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_short_file_that_reaches_the_limit_is_finished_with_timestamps(
    gateway, fleet, is_streamed
):
    fleet.write(" a b c d e f g h", "<0> A b c<4><4> d e f", "<0> d e f g h<4>", "<0> i<1>")
    response = post(gateway, language="en", max_completion_tokens=7, stream=is_streamed)
    result = parse_events(response.text)[-1] if is_streamed else response.json()
    assert (result["text"], result.get("warning")) == ("a b c d e f g h i", None)


def test_a_window_that_cannot_resume_says_which_stretch_it_lost(gateway, fleet):
    fleet.write("<0> a<3>", "<0>" + " la" * 500, "<0> b<3>")
    response = post(gateway, LONG, language="en")
    assert "words may be missing at 30-60 s" in response.headers["x-stanchion-warning"]
    assert response.json()["warning"] == response.headers["x-stanchion-warning"]
    fleet.write(" la" * 500)
    done = parse_events(post(gateway, stream=True).text)[-1]
    assert "missing at 0-10 s" in done["warning"]
    assert done["choices"][0]["finish_reason"] == "length"


def test_a_stream_also_has_what_vllms_clients_read(gateway, fleet):
    fleet.write([" Größer", QUIET, " 🚲 "])
    response = post(
        gateway, stream="true", stream_include_usage="true", **{"include[]": "logprobs"}
    )
    *deltas, done = events = parse_events(response.text)
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "Größer 🚲"
    assert [entry for delta in deltas for entry in delta["logprobs"]] == done["logprobs"]
    assert bytes(b for entry in done["logprobs"] for b in entry["bytes"]) == " Größer 🚲 ".encode()
    assert done["usage"]["completion_tokens"] == len(done["logprobs"]) + 1
    assert response.text.endswith("data: [DONE]\n\n")


def test_a_failure_is_a_status_before_a_stream_and_an_error_within_it(gateway, fleet):
    failure = unavailable("Gone", code="shutting_down")
    fleet.write([failure])
    assert refusal(gateway, stream=True, status=503)["code"] == "shutting_down"
    fleet.write("<0> a<3>", [failure])
    events = gateway.openai.audio.transcriptions.create(file=LONG, model=MODEL, stream=True)
    assert next(events).delta == "a"
    with pytest.raises(openai.APIError, match="Gone"):
        next(events)


def test_a_client_that_leaves_ends_its_sequence(gateway, fleet):
    fleet.write([HANG])
    request = httpx.Request("POST", gateway.url + TRANSCRIPTIONS, files={"file": LONG})
    headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.raw)
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(b"POST %b HTTP/1.1\r\n%b\r\n" % (TRANSCRIPTIONS.encode(), headers))
        connection.sendall(request.read())
        assert fleet.is_hanging.wait(30)
    assert fleet.generation.is_closed.wait(30)


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"timestamp_granularities[]": ["segment", "word"]}, "timestamp_granularities", "word"),
        ({"response_format": "diarized_json"}, "response_format", "speakers"),
        ({"known_speaker_names[]": ["a"]}, "known_speaker_names", "speakers"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy", "not supported"),
        ({"keywords[]": "a"}, "keywords", "prompt"),
        ({"use_beam_search": "true"}, "use_beam_search", "not supported"),
        ({"to_language": "fr"}, "to_language", "only into English"),
        ({"response_format": "xml"}, "response_format", "'verbose_json'"),
        ({"response_format": "srt", "stream": "true"}, "stream", "json or text"),
        ({"language": "klingon"}, "language", "af, am"),
        ({"temperature": "nan"}, "temperature", "finite"),
        ({"seed": "1" * 20}, "seed", "less than"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(gateway, fields, param, complaint):
    error = refusal(gateway, **fields)
    assert error["param"] == param
    assert complaint in error["message"]


def test_fields_that_ask_for_nothing_are_taken(gateway):
    fields = {"n": 1, "use_beam_search": False, "chunking_strategy": "auto", "seed": ""}
    assert reply(gateway, **fields)["text"] == "Hello there."


def test_each_kind_of_model_says_what_to_use(gateway, fleet):
    assert "use /v1/audio/transcriptions" in gateway.refusal(CHAT)["message"]
    fleet.served = served_model()
    assert "use /v1/chat/completions" in refusal(gateway)["message"]
    assert "multipart/form-data" in gateway.refusal(TRANSCRIPTIONS)["message"]


def test_the_file_has_a_limit_of_its_own():
    limits = {"max_body_bytes": 1000, "max_audio_bytes": len(LONG), "max_audio_seconds": 60}
    with serve(fleet=FakeWhisper(), **limits) as gateway:
        assert reply(gateway, counting(60))["usage"]["seconds"] == 60
        assert refusal(gateway, LONG, stream=True)["code"] == "audio_too_long"
        assert "--max-audio-bytes" in refusal(gateway, LONG + b"1", status=413)["message"]


def test_a_full_disk_is_named(gateway, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", partial(open, "/dev/full", "wb"))
    error = refusal(gateway, status=507)
    assert (error["code"], "TMPDIR" in error["message"]) == ("storage_full", True)


def test_the_description_has_the_form_and_an_example(gateway):
    operation = gateway.http.get("/openapi.json").json()["paths"][TRANSLATIONS]["post"]
    content = operation["requestBody"]["content"]["multipart/form-data"]
    assert content["schema"]["required"] == ["file"]
    [example] = content["examples"].values()
    assert example["value"]["model"] == MODEL
    fields = content["schema"]["properties"].items()
    defaults = {name: field["default"] for name, field in fields if name != "file"}
    assert example["value"].items() <= defaults.items()
    assert reply(gateway, **defaults)["text"] == "Hello there."
