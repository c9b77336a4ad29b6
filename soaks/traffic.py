"""The kinds of request that `make chaos` sends, each to a fleet of its own."""

import json
import random

from soaks.faults import Faults, ImageFaults
from tests import pictures, speech
from tests.adapters import write_adapter
from tests.checkpoints import smollm2_folder
from tests.harness.servers import MODEL
from tests.harness.streams import Stream

ADMIN_KEY = "admin"
WORDS = ["the", "river", "city", "seven", "blue", "engine", "walks", "under", "light", "and"]


class Text:
    """Its pool, like the others', is so small that it evicts and preempts."""

    model, faults = MODEL, Faults
    num_requests, num_faults = 1000, 55

    def settings(self, folder):
        return {"kv_cache_memory": "24MiB"}

    def prepare(self, fleet, folder):
        pass

    def make_request(self, rng):
        prefix = " ".join(random.Random(rng.randrange(6)).choices(WORDS, k=60))
        fields = {
            "seed": rng.randrange(10**9),
            "max_tokens": rng.randint(1, 40),
            "temperature": 0.9,
        }
        schema = {"type": "array", "items": {"type": "integer"}, "maxItems": rng.randint(1, 9)}
        fields |= rng.choice(
            [
                {},
                {"n": 2, "top_p": 0.9},
                {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
                {"stop": ["e t", "."], "min_p": 0.05},
                {"structured_outputs": {"json": schema}},
                {"structured_outputs": {"regex": "(yes|no)(, [a-z]{1,8}){3}"}},
            ]
        )
        return {
            "prompt": f"{prefix} {' '.join(rng.choices(WORDS, k=rng.randint(1, 12)))}",
            **fields,
        }

    def send(self, fleet, request):
        return Stream(fleet, **request).result()


class Adapters(Text):
    """More than a step has slots for. A new worker has never seen those that an admin loaded."""

    num_requests, num_faults = 200, 11
    names = ("given", "first", "second", "third")

    def settings(self, folder):
        base = smollm2_folder()
        for seed, name in enumerate(self.names):
            write_adapter(base, folder / name, seed=seed)
        own = {"lora_modules": f"given={folder / 'given'}", "max_loras": "3"}
        return super().settings(folder) | own | {"admin_key": ADMIN_KEY}

    def prepare(self, fleet, folder):
        for name in self.names[1:]:
            fleet.http.post(
                "/v1/load_lora_adapter",
                json={"lora_name": name, "lora_path": str(folder / name)},
                headers={"Authorization": f"Bearer {ADMIN_KEY}"},
            ).raise_for_status()

    def make_request(self, rng):
        return super().make_request(rng) | {"model": rng.choice([self.model, *self.names])}


class Images(Text):
    model, faults = pictures.SMOLVLM, ImageFaults
    num_requests, num_faults = 96, 12

    def settings(self, folder):
        one_tile = json.dumps({"do_image_splitting": False})
        return super().settings(folder) | {"mm_processor_kwargs": one_tile}

    def make_request(self, rng):
        seeds = rng.choices(range(24), k=rng.choice([0, 1, 1, 1, 2]))
        urls = [pictures.data_url(pictures.saved(pictures.picture(seed))) for seed in seeds]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        question = {"type": "text", "text": f"Is there a {rng.choice(WORDS)}? Describe it."}
        parts.insert(rng.choice([0, len(parts)]), question)
        fields = {"seed": rng.randrange(10**9), "max_tokens": rng.randint(1, 40), "n": 2}
        return {"messages": [{"role": "user", "content": parts}], "temperature": 0.9, **fields}

    def send(self, fleet, request):
        texts = ["", ""]
        for chunk in fleet.client.chat.completions.create(model=self.model, stream=True, **request):
            for choice in chunk.choices:
                texts[choice.index] += choice.delta.content or ""
        return texts


class Speech(Text):
    model = "openai/whisper-tiny"
    num_requests, num_faults = 96, 11

    def settings(self, folder):
        return {"kv_cache_memory": "64MiB"}

    def make_request(self, rng):
        samples = speech.speak_for(rng.choice([3, 3, 10, 20, 50]), first=rng.randrange(8))
        fields = rng.choice([{}, {"language": "en"}, {"temperature": 0.4}])
        return {
            "file": ("speech", speech.audio_file(samples, rng.choice(["wav", "flac"]))),
            "response_format": rng.choice(["text", "srt"]),
            "extra_body": {"seed": rng.randrange(10**9)},
            **fields,
        }

    def send(self, fleet, request):
        return fleet.client.audio.transcriptions.create(model=self.model, **request)


KINDS = {"text": Text(), "adapters": Adapters(), "images": Images(), "speech": Speech()}
