"""A speech task, and the sequences that it runs on each window of its audio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.languages import language_code
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import Sampling, SequenceSpec
from stanchion_shared.wire.speech import Audio, SpeechTraits

Work = Literal["transcribe", "translate"]


@dataclass(frozen=True, kw_only=True)
class SpeechTask:
    model: str | None
    work: Work
    languages: Sequence[str] = ()  # those that the audio may be in; empty allows all
    prompt: str = ""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None  # in each window
    cache_salt: str = ""
    wants_times: bool = False
    wants_logprobs: bool = False
    wants_no_speech: bool = False
    is_streamed: bool = False


@dataclass(frozen=True)
class SpeechPlan:
    model: Model
    task: SpeechTask
    caller: Caller
    traits: SpeechTraits
    languages: list[str]  # codes; of several, one is detected
    previous_ids: list[int]  # the prompt, with which every window begins
    sampling: Sampling
    cache_salt: str
    warning: str

    def detection(self, digest: str) -> SequenceSpec:
        """Its one token is a language's."""
        allowed = tuple(self.traits.language_ids[code] for code in self.languages)
        return replace(self._listening(digest), allowed_token_ids=allowed)

    def no_speech(self, digest: str) -> list[SequenceSpec]:
        """Its prompt's only logprob is that of silence, if the model has a token for that."""
        if not self.task.wants_no_speech or self.traits.no_speech_id is None:
            return []
        prompt_ids = [self.traits.start_id, self.traits.no_speech_id]
        return [replace(self._listening(digest), prompt_ids=prompt_ids, num_prompt_logprobs=0)]

    def transcript(self, audio: Audio, language: str, window_number: int) -> SequenceSpec:
        traits, card = self.traits, self.model.card
        prompt_ids = [*self.previous_ids, traits.start_id]
        if traits.language_ids:
            prompt_ids += [traits.language_ids[language], traits.task_ids[self.task.work]]
        if not audio.has_timestamps:
            prompt_ids.append(traits.no_timestamps_id)
        limits = card.context_length - len(prompt_ids), card.max_output_tokens, self.task.max_tokens
        return SequenceSpec(
            prompt_ids,
            min(limit for limit in limits if limit is not None),
            replace(self.sampling, seed=self.sampling.seed ^ window_number),
            stop_token_ids=self.model.codec.eos_token_ids,
            cache_salt=self.cache_salt,
            audio=audio,
        )

    def _listening(self, digest: str) -> SequenceSpec:
        return SequenceSpec(
            [self.traits.start_id],
            max_tokens=1,
            sampling=Sampling(temperature=0),
            cache_salt=self.cache_salt,
            audio=Audio(digest, is_transcribed=False),
        )


def plan_speech(model: Model, task: SpeechTask, caller: Caller) -> SpeechPlan:
    traits = model.require_speech()
    if task.work == "translate" and task.work not in traits.task_ids:
        message = (
            f"The model {model.name} knows only English and cannot translate; use "
            "/v1/audio/transcriptions, or a multilingual Whisper."
        )
        raise bad_request(message, param="model", code="unsupported_task")
    previous_ids, warning = _previous(model, traits, task.prompt.strip())
    seed = model.seeds.draw(caller.tenant, previous_ids) if task.seed is None else task.seed
    sampling = _sampling(model, task, seed)
    salt, languages = model.cache_salt(caller.tenant, task.cache_salt), _languages(traits, task)
    return SpeechPlan(model, task, caller, traits, languages, previous_ids, sampling, salt, warning)


def _sampling(model: Model, task: SpeechTask, seed: int) -> Sampling:
    asked = Sampling(seed, num_top_logprobs=0 if task.wants_logprobs else None, **task.sampling)
    if asked.top_p == 0:
        return replace(asked, top_p=1.0, top_k=1)
    return asked if 0 < asked.top_k < model.codec.vocabulary.num_tokens else replace(asked, top_k=0)


def _previous(model: Model, traits: SpeechTraits, prompt: str) -> tuple[list[int], str]:
    if not prompt:
        return [], ""
    token_ids = model.codec.tokenizer.encode_aliased(f" {prompt}", add_special_tokens=False)
    most = max(model.card.context_length // 2 - 1, 1)  # as in training
    warning = f"Only the last {most} of the prompt's {len(token_ids)} tokens were used."
    return [traits.previous_id, *token_ids[-most:]], warning * (len(token_ids) > most)


def _languages(traits: SpeechTraits, task: SpeechTask) -> list[str]:
    known = list(traits.language_ids) or ["en"]
    if not task.languages:
        return [traits.default_language] if traits.default_language else known
    for given in task.languages:
        if language_code(given) not in known:
            param = "language" if len(task.languages) == 1 else "languages"
            raise bad_field(param, f"must be one of {', '.join(sorted(known))}, got {given[:40]!r}")
    return sorted(set(map(language_code, task.languages)))
