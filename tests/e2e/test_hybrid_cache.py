"""The prefix cache of a model with recurrent layers, as a client sees it."""

import random

import pytest

from tests.harness.stack import Stack
from tests.worker.models.families.tiny_hybrids import write_hybrid

# As Qwen3.5's: the answer's header opens the thinking, and earlier answers have none.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3.5")
    write_hybrid(folder, "qwen3.5", with_tokenizer=True, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Stack(tmp_path_factory.mktemp("logs"), model=str(folder)) as stack:
        stack.serve("--served-model-name", "hybrid")
        yield stack


def tokens(count, seed):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def complete(stack, prompt_ids):
    return stack.client.completions.create(
        model="hybrid", prompt=prompt_ids, max_tokens=3, seed=1, logprobs=2
    )


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("length", [2, 30, 1100])
def test_a_repeated_prompt_hits_all_but_one_token_and_changes_no_bit(stack, length):
    cold, cached = (complete(stack, tokens(length, length)) for _ in range(2))
    assert (cached_tokens(cold), cached_tokens(cached)) == (0, length - 1)
    assert cached.choices == cold.choices


def test_a_turn_reuses_all_that_it_shares_with_the_last(stack):
    messages, num_shared = [], 0
    for question in ("Hello", "Name a fruit", "Another?", "Why that one?"):
        messages.append({"role": "user", "content": question})
        reply = stack.client.chat.completions.create(
            model="hybrid", messages=messages, max_tokens=12, seed=1
        )
        assert cached_tokens(reply) == num_shared
        num_shared = reply.usage.prompt_tokens - len(["<", "think", ">", "\n"])
        messages.append({"role": "assistant", "content": "Pears."})


def test_a_shared_prefix_before_long_tails_is_reused(stack):
    shared = tokens(1500, "one by one")
    hits = [cached_tokens(complete(stack, shared + tokens(700, seed))) for seed in range(64)]
    assert hits.count(1500) >= 62


def test_prompts_sent_together_compute_their_prefix_once(stack):
    prompts = [tokens(1500, "together") + tokens(700, seed) for seed in range(64)]
    assert cached_tokens(complete(stack, prompts)) == 63 * 1500
