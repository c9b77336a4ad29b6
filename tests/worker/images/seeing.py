"""A checkpoint with a tower in the real engine, beside what transformers computes of it."""

import importlib
import json

import pytest
import tokenizers
import torch
from transformers import AutoModelForImageTextToText

from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.images import ImageSpan
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.boot.generator import load_model
from stanchion_worker.boot.vision import Vision
from stanchion_worker.engine.media_encoding import ImageEncoding
from stanchion_worker.engine.media_queue import MediaQueue
from stanchion_worker.images.preprocessor import Preprocessor
from stanchion_worker.settings import WorkerSettings
from tests.worker.rig import Rig

FLOAT32 = {"dtype": "float32", "kv_cache_dtype": "float32"}
_GREEDY = Sampling(temperature=0, num_top_logprobs=10)
_IMAGE_PROCESSORS = {"qwen3": "qwen2_vl", "mistral3": "pixtral"}  # if not of the model's type


def settings_for(folder, **fields):
    defaults = {"device": "cpu", "threads": 1, "kv_cache_memory": 2**23}
    return WorkerSettings(model=str(folder), **defaults | fields)


def load(folder, **fields):
    """The tower, and then what `load_model` gives."""
    vision = Vision(settings := settings_for(folder, **fields), folder)
    loaded = load_model(settings, folder, "boot", vision=vision)
    return vision.tower, *loaded


class Seeing:
    """A prompt is a list of texts and pictures."""

    def __init__(self, folder, **fields):
        self.folder, self.options = folder, fields.get("mm_processor_kwargs", {})
        self.tower, self.runner, self.card, self.assets = load(folder, **fields)
        assert self.tower, self.card.why_no_images
        self.preprocessor = Preprocessor(folder, self.options)
        self._tokenizer = tokenizers.Tokenizer.from_str(self.assets.tokenizer_json)
        self._prepared, self._reference = {}, None

    def rig(self, step_tokens=512, **options):
        """With an empty cache."""

        def fetch(attempt_id, digest):
            media.provide(attempt_id, digest, self._prepared[digest], None)

        media = MediaQueue(ImageEncoding(self.tower), fetch)
        options = {"runner": self.runner, "card": {"images": self.card.images}} | options
        return Rig(step_tokens=step_tokens, assets=self.assets, media=media, **options)

    def ask(self, rig, prompt, max_tokens=5):
        ids, spans = self.tokenize(prompt)
        return rig.add(ids, max_tokens, images=spans, sampling=_GREEDY)

    def answer(self, rig, prompt, max_tokens=5):
        """Its tokens and logprobs, and how much of the prompt was cached."""
        attempt_id = self.ask(rig, prompt, max_tokens)
        rig.finish()
        assert not rig.failures
        return (rig.tokens(attempt_id), rig.logprobs(attempt_id)), rig.cached(attempt_id)

    def tokenize(self, prompt):
        ids, spans = [], []
        for part in prompt:
            if isinstance(part, str):
                ids += self._tokenizer.encode(part).ids
                continue
            prepared, digest = self.preprocessor.prepare(part), media_digest("", part.tobytes())
            self._prepared[digest], layout = prepared.tensors, prepared.layout
            added = self._tokenizer.encode(layout.text).ids
            own = [len(ids) + i for i, id_ in enumerate(added) if id_ == self.card.images.token_id]
            assert len(own) == layout.num_rows
            spans.append(ImageSpan(digest, own[0], own[-1] + 1, layout.grid))
            ids += added
        return ids, tuple(spans)

    def assert_as_transformers(self, prompt, answer, tolerance=0.001):
        tokens, logprobs = answer
        ids = torch.tensor([self.tokenize(prompt)[0] + tokens[:-1]])
        self._reference = self._reference or reference_model(self.folder)
        pictures = [part for part in prompt if not isinstance(part, str)]
        inputs = reference_inputs(self.folder, pictures, self.options) if pictures else {}
        kinds = (ids == self.card.images.token_id).long()
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = kinds
        elif self.card.images.is_two_way:
            inputs["token_type_ids"] = kinds
        with torch.inference_mode():
            logits = self._reference(ids, **inputs, logits_to_keep=len(tokens)).logits[0]
        for ours, theirs in zip(logprobs, logits.log_softmax(1), strict=True):
            top, values = zip(*ours.top, strict=True)
            assert values == pytest.approx(theirs[list(top)].tolist(), abs=tolerance)


def reference_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


def reference_inputs(folder, pictures, options):
    """By transformers' image processor on its own, from the file to normalised floats."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"].partition("_")[0]
    name = _IMAGE_PROCESSORS.get(model_type, model_type)
    module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    processor = getattr(module, module.__all__[0]).from_pretrained(folder)
    if name == "pixtral":  # as its processor has it, for patches that are merged by four
        options = options | {"patch_size": 2 * processor.patch_size}
    inputs = dict(processor([pictures], return_tensors="pt", **options))
    inputs.pop("num_crops", None)
    return inputs
