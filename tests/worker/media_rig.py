"""An engine with fake adapters and encoders, whose tokens depend on all that a step is given."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stanchion_shared.errors import bad_request
from stanchion_shared.wire.adapters import Adapter
from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.images import ImageSpan, ImageTraits
from stanchion_shared.wire.speech import Audio
from stanchion_worker.engine.adapter_library import AdapterLibrary
from stanchion_worker.engine.media_encoding import AudioEncoding, ImageEncoding
from stanchion_worker.engine.media_queue import MediaQueue
from stanchion_worker.runner import GroupShape, RunnerTraits
from tests.harness import builders
from tests.worker.layered_runner import LayeredRunner
from tests.worker.rig import Rig

IMAGE_TOKEN = 11
CROSS_LENGTH = 40
STEP_S, PIECE_S = 0.02, 0.004  # on the rig's clock: of a step, and of an encoder between pauses


@dataclass(frozen=True)
class FakeAdapter:
    digest: str
    num_bytes: int = 1
    tower_updates: bool = False


class MediaRunner(LayeredRunner):
    def __init__(self, traits, clock):
        super().__init__(traits)
        self.clock, self.slots, self.plans = clock, {0: ""}, []
        self.encoded, self.num_pieces = [], 3
        self.files = {}  # by folder, the digest of its adapter, if that is not its name

    def read_adapter(self, folder):
        if folder.name == "gone":
            raise bad_request(f"There is no {folder}")
        return FakeAdapter(self.files.get(folder.name, folder.name))

    def place_adapter(self, slot, adapter):
        self.slots.pop(slot, None)
        if adapter.digest == "unplaceable":
            raise RuntimeError("out of memory")
        self.slots[slot] = adapter.digest

    def forward(self, plan):
        self.plans.append(plan)
        self.clock.now += STEP_S
        values = {}
        for image in plan.images:
            values |= zip(image.rows, np.frombuffer(image.values, np.float32).tolist(), strict=True)
        inputs = []
        for chunk in plan.chunks:
            assert all(end <= chunk.start + chunk.num_tokens for _, end in chunk.two_way_runs)
            shared = self.slots[chunk.adapter], self._heard(chunk)
            for offset, position in enumerate(range(chunk.start, chunk.start + chunk.num_tokens)):
                place = tuple(axis[offset] for axis in chunk.rope_places or ()) or (position,) * 3
                row = len(inputs)
                inputs.append(hash((plan.token_ids[row], values.get(row), place, shared)))
        super().forward(replace(plan, token_ids=inputs))

    def encode(self, data, target, pause):
        """As a tower, whose target is an adapter, or as a speech encoder."""
        for _ in range(self.num_pieces):
            self.clock.now += PIECE_S
            pause()
            if data.startswith(b"bad"):
                raise RuntimeError("a kernel refused its input")
            for block_id in target if isinstance(target, list) else ():
                self._write(block_id, "cross", 0, data)
        self.encoded.append(data)
        if not isinstance(target, list):
            count = int(data.split(b":")[1])
            return np.float32([[hash((data, row)) % 10**6] for row in range(count)])
        return None

    def _heard(self, chunk):
        if not self.traits.groups[-1].cross_length:
            return None
        [data] = {self._read(block_id, "cross", 0) for block_id in chunk.further_tables[-1]}
        assert data
        return data


class MediaRig(Rig):
    def __init__(self, *, hears=False, is_two_way=False, max_loras=0, num_blocks=256, **options):
        self.clock = builders.Clock()
        groups = options.pop("groups", (GroupShape(16),))
        traits = RunnerTraits(
            backend="fake",
            arithmetic="none",
            vocab_size=64,
            context_length=8192,
            block_size=16,
            num_blocks=num_blocks,
            context_per_token=3000,
            groups=(*groups, GroupShape(16, cross_length=CROSS_LENGTH)) if hears else groups,
            blocks_per_state=options.pop("blocks_per_state", 0),
            max_loras=max_loras,
        )
        runner = MediaRunner(traits, self.clock)
        self.files, self.wanted, self.fetched = {}, [], []
        self.delivers = True
        encoding = AudioEncoding(runner) if hears else ImageEncoding(runner)
        self.media = MediaQueue(encoding, lambda *wanted: self.wanted.append(wanted), self.clock)
        self.library = AdapterLibrary(
            runner, lambda source, _: (Path(source), source, None), lambda: self._woken.set()
        )
        super().__init__(
            runner=runner,
            card={"images": None if hears else ImageTraits("<image>", IMAGE_TOKEN, 9, is_two_way)},
            media=self.media,
            adapters=self.library,
            clock=self.clock,
            **options,
        )

    def ask(self, parts, max_tokens=4, adapter=None, audio=None, **fields):
        """A part is a list of tokens, or an image as (name, rows, columns)."""
        prompt_ids, spans = [], []
        for part in parts:
            if isinstance(part, tuple):
                name, *grid = part
                count = grid[0] * grid[1]
                digest, start = self._keep(f"{name}:{count}"), len(prompt_ids)
                spans.append(ImageSpan(digest, start, start + count, tuple(grid)))
                part = [IMAGE_TOKEN] * count
            prompt_ids += part
        return self.add(
            prompt_ids,
            max_tokens,
            images=tuple(spans),
            adapter=adapter and Adapter(adapter, adapter),
            audio=audio and Audio(self._keep(audio), is_transcribed=False),
            **fields,
        )

    def answer(self, *arguments, **fields):
        attempt_id = self.ask(*arguments, **fields)
        self.finish()
        return self.tokens(attempt_id)

    def step(self):
        while self.wanted and self.delivers:
            attempt_id, digest = self.wanted.pop(0)
            self.fetched.append(self.files[digest])
            self.media.provide(attempt_id, digest, self.files[digest], None)
        super().step()
        assert not self.runner.wrong_reads

    def _awaits_threads(self):
        return not (self.wanted and self.delivers)

    def _keep(self, text):
        digest = media_digest("", text.encode())
        self.files[digest] = text.encode()
        return digest
