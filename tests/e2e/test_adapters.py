"""LoRA adapters on the real model, through the openai client."""

import openai
import pytest

from tests.adapters import write_adapter
from tests.checkpoints import smollm2_folder, write_llama
from tests.harness import streams
from tests.harness.servers import MODEL
from tests.harness.stack import Stack

NAMES = "a", "b", "c"
PROMPT = "The lighthouse keeper counted the ships that passed the rocks that night, and wrote:"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def write(folder, seed, **config):
    return write_adapter(smollm2_folder(), folder, seed=seed, rank=4, strength=0.6, **config)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    modules = [f"{name}={write(folder / name, seed)}" for seed, name in enumerate(NAMES)]
    with Stack(folder, env={"STANCHION_ADMIN_KEY": "admin"}) as stack:
        flags = "--max-loras", 2, "--threads", 1, "--kv-cache-memory", "64MiB"
        stack.serve(*flags, "--lora-modules", *modules)
        yield stack
        assert "starting another" not in stack.log


def admin(stack, verb, name, **fields):
    headers, body = {"Authorization": "Bearer admin"}, {"lora_name": name, **fields}
    return stack.http.post(f"/v1/{verb}_lora_adapter", json=body, headers=headers)


def complete(stack, model, prompt=PROMPT):
    """The text, and how many tokens were cached."""
    reply = stack.client.completions.create(model=model, prompt=prompt, extra_body=GREEDY)
    assert reply.model == model
    return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens


def test_each_adapter_has_its_own_answer_and_its_own_cache(stack):
    assert [(each.id, getattr(each, "parent", None)) for each in stack.client.models.list()] == [
        (MODEL, None),
        *((name, MODEL) for name in NAMES),
    ]
    texts, cached = zip(*(complete(stack, name) for name in (MODEL, *NAMES)), strict=True)
    assert (len(set(texts)), set(cached)) == (4, {0})
    text, num_cached = complete(stack, "a")
    assert (text, num_cached > 10) == (texts[1], True)


def test_more_adapters_than_slots_stream_together_as_they_do_alone(stack):
    def start(model, salt):
        fields = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "cache_salt": salt}
        return streams.Stream(stack, "Once upon a time", model=model, **fields)

    models = MODEL, *NAMES
    alone = [start(model, "alone").result() for model in models]
    assert streams.results([start(model, "mixed") for model in models * 2]) == alone * 2


def test_a_name_is_loaded_replaced_and_unloaded(stack, tmp_path):
    prompt = "A name stands for whatever its folder held when it was last loaded, and"
    of_a, of_b = (complete(stack, name, prompt)[0] for name in "ab")
    path = str(write(tmp_path, seed=0))
    assert admin(stack, "load", "new", lora_path=path).is_success
    assert complete(stack, "new", prompt)[0] == of_a

    write(tmp_path, seed=9)
    assert admin(stack, "load", "new", lora_path=path, load_inplace=True).is_success
    text, num_cached = complete(stack, "new", prompt)
    assert (text in (of_a, of_b), num_cached) == (False, 0)

    assert admin(stack, "unload", "new").is_success
    with pytest.raises(openai.NotFoundError):
        complete(stack, "new")


def test_an_adapter_that_cannot_be_computed_is_refused_with_the_reason(stack, tmp_path):
    refused = {
        "DoRA": write(tmp_path / "dora", seed=0, use_dora=True),
        "does not fit this model": write_adapter(
            write_llama(tmp_path / "tiny"), tmp_path / "for-tiny"
        ),
        "adapter_config.json": tmp_path,
    }
    for reason, path in refused.items():
        reply = admin(stack, "load", "bad", lora_path=str(path))
        assert (reply.status_code, reason in reply.text) == (400, True), reply.text
