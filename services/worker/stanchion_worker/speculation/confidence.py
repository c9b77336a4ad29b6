"""Learns how often a model's guesses are right, by how sure of each it was."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import msgspec

from stanchion_worker.plan import Draw, Sample

_NUM_GRADES = 8
_NUM_RIVALS = 8  # the likeliest tokens, which stand for all when a temperature is applied
_PRIOR_GUESSES = 4
_KEPT = 0.99  # of a grade's record, by each of its guesses


@dataclass(frozen=True, slots=True)
class Grade:
    is_sampled: bool
    level: int | None = None  # None: a guess that is yet to be made


@dataclass(slots=True)
class _Record:
    num_guessed: float = 0.0
    num_right: float = 0.0


def with_logprobs(draw: Draw) -> Draw:
    """The same draw, whose sample can be graded."""
    count = _NUM_RIVALS if draw.sampling.temperature else 0
    return replace(draw, sampling=msgspec.structs.replace(draw.sampling, num_top_logprobs=count))


def grade(sample: Sample, temperature: float) -> Grade:
    if (logprobs := sample.logprobs) is None:
        return Grade(temperature > 0)
    if temperature:
        rivals = dict(logprobs.top) | {sample.token_id: logprobs.logprob}
        best = max(rivals.values())
        weights = {token: math.exp((x - best) / temperature) for token, x in rivals.items()}
        probability = weights[sample.token_id] / sum(weights.values())
    else:
        probability = math.exp(logprobs.logprob)
    return Grade(temperature > 0, min(int(probability * _NUM_GRADES), _NUM_GRADES - 1))


class Confidence:
    def __init__(self) -> None:
        self._records: dict[Grade, _Record] = defaultdict(_Record)

    def chance(self, grade: Grade) -> float:
        """That a guess is right if those before it are. At first the model is believed."""
        record = self._records[grade]
        believed = 0.7 if grade.level is None else (grade.level + 0.5) / _NUM_GRADES
        num_right = record.num_right + believed * _PRIOR_GUESSES
        return num_right / (record.num_guessed + _PRIOR_GUESSES)

    def learn(self, grade: Grade, *, was_right: bool) -> None:
        for each in {grade, Grade(grade.is_sampled)}:
            record = self._records[each]
            record.num_guessed = _KEPT * record.num_guessed + 1
            record.num_right = _KEPT * record.num_right + was_right
