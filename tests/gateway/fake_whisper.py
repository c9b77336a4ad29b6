"""A fleet with Whisper's tokenizer, which writes what a test's function makes of each window."""

import json
import re
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

from stanchion_shared.wire.cards import ModelAssets
from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_shared.wire.speech import AudioWindow, SpeechTraits
from tests.gateway.fake_fleet import FakeFleet, FakeGeneration, ServedModel, served_model
from tests.speech import RATE, audio_file

WHISPER = "openai/whisper-tiny"
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
END, START, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = 50257, 50258, 50361, 50362, 50363


@cache
def _text_of(name):
    return Path(hf_hub_download(WHISPER, name)).read_text()


@cache
def tokenizer():
    return tokenizers.Tokenizer.from_str(_text_of("tokenizer.json"))


def tokens_of(text):
    """`<1.5>` is a timestamp."""
    token_ids = []
    for index, part in enumerate(re.split(r"<([\d.]+)>", text)):
        if index % 2:
            token_ids.append(NO_TIMESTAMPS + 1 + round(float(part) * 50))
        else:
            token_ids += tokenizer().encode(part, add_special_tokens=False).ids
    return token_ids


def served_whisper(**changes):
    config = json.loads(_text_of("generation_config.json"))
    languages = {token[2:-2]: token_id for token, token_id in config["lang_to_id"].items()}
    ids = START, PREVIOUS, NO_TIMESTAMPS, NO_SPEECH, languages, config["task_to_id"]
    traits = msgspec.structs.replace(SpeechTraits(RATE, 30 * RATE, 0.02, *ids), **changes)
    card = served_model(speech=traits, context_length=448, assets_id="whisper").card
    assets = ModelAssets(
        tokenizer_json=_text_of("tokenizer.json"),
        vocab_size=51865,
        eos_token_ids=(END,),
        chat_templates={},
        special_tokens={},
    )
    return ServedModel(card, assets)


def counting(seconds, kind="flac"):
    """A file in which each second's samples are its number."""
    return audio_file(np.arange(seconds, dtype=np.int16).repeat(RATE), kind)


def count_aloud(samples):
    """Says each second's number, in segments of 7 s. A full window ends in the midst of one."""
    numbers, text = samples[::RATE].tolist(), ""
    for start in range(0, len(numbers), 7):
        words = numbers[start : start + 7]
        text += f"<{start}>" + "".join(f" {number}" for number in words)
        if len(words) == 7 or len(numbers) < 30:
            text += f"<{start + len(words)}>"
    return text


class Heard(NamedTuple):
    specs: list[SequenceSpec]
    num_samples: int
    is_excerpt: bool
    is_sequel: bool


class _WindowGeneration(FakeGeneration):
    """A second sequence only listens, and ends after one token."""

    def _update(self, index, token_id):
        return super()._update(index, token_id if index == 0 else END)


class FakeWhisper(FakeFleet):
    def reset(self):
        super().reset()
        self.served = served_whisper()
        self.heard = []
        self.language = "de"
        self.write("<0> Hello there.<1>")

    def write(self, *windows):
        """Each is a text, or a list of texts and steps as `say` takes. The last is repeated."""
        remaining = list(windows)
        self.transcribe = lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]

    def holding(self, model):
        return nullcontext()

    async def generate(self, card, specs, request_id, tenant, is_background, *, media, follows):
        await super().generate(card, specs, request_id, tenant, is_background)
        first = self.specs[0]
        data = media[first.audio.digest]
        assert first.audio.digest == media_digest(first.cache_salt, data)
        window = msgspec.msgpack.decode(data, type=AudioWindow)
        samples = np.frombuffer(window.samples, "<i2")
        self.heard.append(Heard(self.specs, len(samples), window.is_excerpt, follows is not None))
        if first.audio.is_transcribed:
            steps = [steps] if isinstance(steps := self.transcribe(samples), str) else steps
            script = [x for s in steps for x in (tokens_of(s) if isinstance(s, str) else [s])]
        else:
            script = [card.speech.language_ids[self.language]]
        self.generation = _WindowGeneration(specs, [*script, END], self.is_hanging, ())
        return self.generation
