"""Whisper in the engine, on the cpu backend."""

import pytest
import torch
import transformers

from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.sequences import Sampling
from stanchion_shared.wire.speech import Audio
from stanchion_worker.boot.speech import load_speech
from stanchion_worker.checkpoint.model_files import locate
from stanchion_worker.engine.media_encoding import AudioEncoding
from stanchion_worker.engine.media_queue import MediaQueue
from stanchion_worker.settings import WorkerSettings
from tests.speech import SENTENCES, speak_for
from tests.worker.rig import Rig
from tests.worker.speech.tiny_whisper import (
    FIRST_TIMESTAMP,
    GENERATION,
    IDS,
    PROMPT,
    noise,
    reference_features,
    reference_logits,
    window_of,
    write_whisper,
)

SAMPLES = noise(12_000)
GREEDY = Sampling(temperature=0, num_top_logprobs=2)
SEEDED = Sampling(seed=3, temperature=0.8, num_top_logprobs=2)


def load(folder, pool_bytes):
    small = {"device": "cpu", "threads": 1, "kv_cache_memory": pool_bytes, "numa_bind": False}
    return load_speech(WorkerSettings(model=str(folder), **small), folder, "boot")


class SpeechRig(Rig):
    def __init__(self, loaded, **options):
        runner, card, assets, self._encoder = loaded
        self._windows, self._wanted, self.num_encoded = {}, [], 0
        self._media = MediaQueue(AudioEncoding(self), lambda *wanted: self._wanted.append(wanted))
        options |= {"card": {"speech": card.speech}, "context_length": card.context_length}
        super().__init__(runner=runner, assets=assets, media=self._media, **options)

    def encode(self, *arguments):
        self._encoder.encode(*arguments)
        self.num_encoded += 1

    def step(self):
        while self._wanted:
            attempt_id, digest = self._wanted.pop()
            self._media.provide(attempt_id, digest, self._windows[digest], None)
        super().step()
        assert not self.failures

    def _awaits_threads(self):
        return False

    def hear(self, samples, prompt_ids=PROMPT, max_tokens=40, rules=None, **fields):
        self._windows[digest := media_digest("", window_of(samples))] = window_of(samples)
        audio = Audio(digest, **rules or {"has_timestamps": True})
        return self.add(prompt_ids, max_tokens, audio=audio, **{"sampling": SEEDED} | fields)

    def answer(self, *arguments, **fields):
        attempt_id = self.hear(*arguments, **fields)
        self.finish()
        return list(zip(self.tokens(attempt_id), self.logprobs(attempt_id), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def tiny(folder):
    return load(folder, 2**18)


@pytest.fixture(scope="module")
def alone(tiny):
    return SpeechRig(tiny, caches=False, speculates=False).answer(SAMPLES)


def test_a_transcript_keeps_the_rules(alone):
    token_ids = [token_id for token_id, _ in alone]
    timestamps = [x for x in token_ids if x >= FIRST_TIMESTAMP]
    assert FIRST_TIMESTAMP <= token_ids[0] <= FIRST_TIMESTAMP + 5
    assert len(timestamps) > 2
    assert timestamps == sorted(timestamps)
    assert not set(token_ids) & set(GENERATION["suppress_tokens"])


def test_batched_and_preempted_equals_alone(tiny, alone):
    rig = SpeechRig(tiny, step_tokens=7)
    for seed in range(1, 5):
        rig.hear(noise(9000, seed), max_tokens=60)
    assert rig.answer(SAMPLES) == alone
    assert rig.report.num_preemptions > 0


@pytest.mark.parametrize("num_delivered", [1, 2, 3, 4, 17])
def test_resumed_equals_alone(tiny, alone, num_delivered):
    delivered = [token_id for token_id, _ in alone[:num_delivered]]
    assert SpeechRig(tiny).answer(SAMPLES, output_ids=delivered) == alone[num_delivered:]


def test_guessed_tokens_keep_the_rules(tiny):
    plain = SpeechRig(tiny, speculates=False).answer(SAMPLES, sampling=GREEDY)
    rig = SpeechRig(tiny)
    assert rig.answer(SAMPLES, sampling=GREEDY) == plain
    assert rig.num_steps < len(plain)


def test_a_window_is_encoded_once_for_its_language_its_silence_and_its_text(folder, tiny, alone):
    rig, free = SpeechRig(tiny), {"is_transcribed": False}
    languages, start, suppressed = (IDS["en"], IDS["de"]), PROMPT[0], IDS["startofprev"]
    expected = reference_logits(folder, SAMPLES, [start])[0].log_softmax(0)
    ((language, _),) = rig.answer(
        SAMPLES, [start], 1, free, sampling=GREEDY, allowed_token_ids=languages
    )
    assert language == max(languages, key=expected.__getitem__)
    assert (
        rig.answer(SAMPLES, [start], 1, free, allowed_token_ids=(suppressed,))[0][0] == suppressed
    )
    scored = rig.hear(SAMPLES, [start, IDS["nospeech"]], 0, free, num_prompt_logprobs=0)
    assert rig.answer(SAMPLES) == alone
    silence = rig.outputs[scored][0].prompt_logprobs[-1].logprob
    assert silence == pytest.approx(float(expected[IDS["nospeech"]]), abs=1e-3)
    assert rig.num_encoded == 1


def test_whisper_tiny_gives_transformers_tokens():
    folder, samples = locate("openai/whisper-tiny", None), speak_for(12)
    rig = SpeechRig(loaded := load(folder, 2**25))
    speech, end_ids = loaded[1].speech, loaded[2].eos_token_ids
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    with torch.inference_mode():
        heard = model.model.encoder(reference_features(samples))
    for has_timestamps in (False, True):
        prompt_ids = [speech.start_id, speech.language_ids["en"], speech.task_ids["transcribe"]]
        prompt_ids += [speech.no_timestamps_id] * (not has_timestamps)
        rules = {"has_timestamps": has_timestamps}
        answer = rig.answer(
            samples, prompt_ids, 200, rules, sampling=GREEDY, stop_token_ids=end_ids
        )
        (expected,) = model.generate(
            encoder_outputs=heard,
            language="en",
            return_timestamps=has_timestamps,
            force_unique_generate_call=True,
        ).tolist()
        assert prompt_ids + [token_id for token_id, _ in answer] == expected
    assert SENTENCES[0] in transformers.AutoTokenizer.from_pretrained(folder).decode(expected)
