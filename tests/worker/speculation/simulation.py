"""A target and a draft model on the fake backend, whose steps take simulated time."""

import math
import random

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker.plan import Sample
from stanchion_worker.runner import RunnerTraits
from stanchion_worker.speculation.draft_model import DraftModel
from tests.harness import builders
from tests.harness.plugins.fake_backend import FakeRunner
from tests.worker.layered_runner import LayeredRunner
from tests.worker.rig import Rig

VOCAB_SIZE = 4096  # so that random text does not repeat
STEP_S = 0.065
_ASSETS = builders.assets(VOCAB_SIZE, VOCAB_SIZE)


def prompt(count, seed=0):
    return random.Random(seed).choices(range(100, VOCAB_SIZE), k=count)


def dense_step_s(num_rows):
    return max(STEP_S, 0.008 * num_rows)


def draft_step_s(num_rows):
    return max(0.004, 0.0005 * num_rows)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Timed:
    def __init__(self, clock, step_s, **declared):
        usual = {"vocab_size": VOCAB_SIZE, "context_length": 8192, "num_blocks": 2048}
        self.traits = RunnerTraits(
            backend="fake", arithmetic="", block_size=16, context_per_token=3000, **usual | declared
        )
        self.fake = (LayeredRunner if self.traits.groups else FakeRunner)(traits=self.traits)
        self.clock, self.step_s = clock, step_s
        self.error = None

    def forward(self, plan):
        self.clock.now += self.step_s(len(plan.token_ids))
        if self.error:
            raise self.error
        self.fake.forward(plan)

    def sample(self, draws):
        return self.fake.sample(draws)


class Guesser(Timed):
    """Right at `hit_rate`, but only if its cache and its draws are those of the target."""

    hit_rate = 1.0
    knows_when_wrong = False

    def sample(self, draws):
        samples = []
        for draw, sample in zip(draws, self.fake.sample(draws), strict=True):
            is_right = hash((self.fake.rows[draw.row], 1)) % 1000 < 1000 * self.hit_rate
            token_id = sample.token_id ^ (not is_right)
            sure, other = math.log(0.95), math.log(0.05)
            if self.knows_when_wrong and not is_right:
                sure, other = other, sure
            samples.append(Sample(token_id, TokenLogprobs(sure, [(token_id ^ 2, other)])))
        return samples


class Pair(Rig):
    def __init__(self, target=(), draft=(), step_s=dense_step_s, drafts=True, **options):
        self.clock = Clock()
        self.draft = Guesser(self.clock, draft_step_s, **dict(draft))
        runner = Timed(self.clock, step_s, **dict(target))
        self.model = DraftModel(
            self.draft, runner.traits.vocab_size, options.get("step_tokens", 512)
        )
        options.setdefault("assets", _ASSETS)
        proposer = self.model if drafts else None
        super().__init__(runner=runner, proposer=proposer, clock=self.clock, **options)
        self.num_drafted = self.num_accepted = 0

    def step(self):
        super().step()
        self.num_drafted += self.report.num_drafted_tokens
        self.num_accepted += self.report.num_accepted_tokens

    def serve(self, num_rounds, at_once=1, num_in=40, num_out=128, seed=0):
        """Returns the simulated seconds that it took."""
        started_at = self.clock.now
        for number in range(num_rounds):
            for each in range(at_once):
                self.add(prompt(num_in, f"{seed} {number} {each}"), num_out)
            self.finish()
        assert not self.failures
        return self.clock.now - started_at
