"""Whisper through the openai client, on synthesised speech, against transformers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.harness.stack import Stack
from tests.harness.whisper_reference import Reference
from tests.speech import GERMAN, RATE, SENTENCES, audio_file, silence, speak, speak_for

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
SMALL_SERVER = ("--threads", 1, "--kv-cache-memory", "512M")
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=[TINY, pytest.param(BASE, marks=slow)])
def server(request, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("speech"), model=request.param) as stack:
        stack.serve(*SMALL_SERVER)
        engines = stack.engine_pids()
        yield stack
        assert stack.engine_pids() == engines


@pytest.fixture(scope="module")
def reference(server):
    return Reference(server.model)


def transcribe(server, samples, file=None, **fields):
    create = server.client.audio.transcriptions.create
    return create(file=file or audio_file(samples), model=server.model, **fields)


def segments(server, samples, **fields):
    result = transcribe(server, samples, response_format="verbose_json", **fields)
    return [(round(s.start, 2), round(s.end, 2), s.text) for s in result.segments]


def within(expected, samples):
    """transformers may name a time past the end, and keeps segments without text."""
    end_s = round(round(len(samples) / RATE, 3), 2)
    return [(min(a, end_s), min(b, end_s), text) for a, b, text in expected if text.strip()]


def test_a_sentence_has_transformers_text_whole_and_streamed(server, reference):
    samples = speak(SENTENCES[5])
    assert [transcribe(server, samples).text] == reference.texts([samples]) == [SENTENCES[5]]
    *deltas, done = transcribe(server, samples, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == SENTENCES[5]
    assert transcribe(server, samples, response_format="text") == f"{SENTENCES[5]}\n"
    srt, vtt = (transcribe(server, samples, response_format=name) for name in ("srt", "vtt"))
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0")
    assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    assert "next Friday afternoon" in srt
    with pytest.raises(openai.BadRequestError, match="use /v1/audio/transcriptions"):
        server.client.completions.create(model=server.model, prompt="Hi")


def test_a_long_recording_has_transformers_segments(server, reference):
    samples = speak_for(40)
    expected = within(reference.segments(samples, language="en"), samples)
    assert segments(server, samples, language="en") == expected
    assert expected[-1][1] > 39


def test_the_language_is_detected(server):
    result = transcribe(server, speak(GERMAN, "de"), response_format="verbose_json")
    assert result.language == "german"
    assert "Morgen" in result.text
    assert all(s.no_speech_prob < 0.5 and -2 < s.avg_logprob < 0 for s in result.segments)


@slow
def test_a_translation_has_transformers_text(server, reference):
    samples = speak(GERMAN, "de")
    result = server.client.audio.translations.create(file=audio_file(samples), model=server.model)
    assert [result.text] == reference.texts([samples], task="translate")
    assert "I" in result.text.split()  # and not "ich"


@slow
@pytest.mark.parametrize("seconds", [3, 12, 24, 33, 95])
@pytest.mark.parametrize("prompt", ["", "Notes from Friday, in short."])
def test_any_length_has_transformers_text(server, reference, seconds, prompt):
    samples = speak_for(seconds, first=seconds)
    [text] = reference.texts([samples], prompt=prompt)
    assert transcribe(server, samples, prompt=prompt).text == text
    *deltas, _ = transcribe(server, samples, prompt=prompt, stream=True)
    assert "".join(event.delta for event in deltas) == text
    expected = within(reference.segments(samples, prompt=prompt), samples)
    assert segments(server, samples, prompt=prompt) == expected


@slow
@pytest.mark.parametrize(
    ("kind", "rate", "layout"),
    [
        ("wav", 8_000, "mono"),
        ("mp3", 44_100, "stereo"),
        ("m4a", 48_000, "5.1"),
        ("ogg", 24_000, "mono"),
        ("flac", 96_000, "stereo"),
        ("webm", 48_000, "stereo"),
    ],
)
def test_every_container_gives_the_sentence(server, kind, rate, layout):
    file = "misnamed.wav", audio_file(speak(SENTENCES[6]), kind, rate, layout)
    assert transcribe(server, None, file).text == SENTENCES[6]


@slow
def test_eight_at_once_equal_each_alone(server, reference):
    recordings = [speak(sentence) for sentence in SENTENCES]

    def ask(samples, salt):
        fields = {"response_format": "verbose_json", "extra_body": {"cache_salt": salt}}
        return transcribe(server, samples, **fields).model_dump()

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(ask, recordings, ["together"] * 8))
        texts = [result.text for result in clients.map(transcribe, [server] * 8, recordings)]
    assert together == [ask(samples, "alone") for samples in recordings]
    assert texts == reference.texts(recordings)


@slow
def test_a_text_that_outgrows_its_window_is_finished(server):
    samples = speak_for(22, first=2)
    result = transcribe(server, samples, extra_body={"max_completion_tokens": 45})
    words = ("river", "milk", "garden", "Friday", "project", "question")
    assert [result.text.count(word) for word in words] == [1] * 6
    assert "warning" not in result.model_dump()


@slow
def test_silence_and_noise_are_heard_to_their_end(server):
    noise = np.random.default_rng(0).normal(0, 2000, 35 * RATE).astype(np.int16)
    samples = np.concatenate([silence(35), noise, silence(20), speak(SENTENCES[6])])
    result = transcribe(server, samples, response_format="verbose_json", language="en")
    assert result.duration == pytest.approx(len(samples) / RATE, abs=1e-3)
    assert result.segments[0].no_speech_prob > 0.5
    assert "help with this project" in result.text


@slow
def test_a_recording_is_one_request_for_its_key_and_outlasts_a_drain(tmp_path):
    keys, access_log = tmp_path / "keys.yaml", tmp_path / "access.log"
    keys.write_text("a: {key: none, requests_per_minute: 1, tokens_per_minute: 20}")
    samples = speak_for(100)
    with Stack(tmp_path, model=TINY) as stack:
        process = stack.serve(*SMALL_SERVER, "--keys-file", keys, "--access-log", access_log)
        events = transcribe(stack, samples, stream=True)
        with pytest.raises(openai.RateLimitError):
            transcribe(stack, samples)
        process.signal(signal.SIGTERM)
        *_, done = events
        assert process.popen.wait(60) == 0
    assert done.text.count("Friday") == 3
    lines = map(json.loads, access_log.read_text().splitlines())
    [line] = [line for line in lines if line["status"] == 200]
    assert (line["key"], line["model"]) == ("a", TINY)
    assert line["generated_tokens"] == done.usage.output_tokens
    assert line["audio_seconds"] == pytest.approx(len(samples) / RATE, abs=1e-3)
