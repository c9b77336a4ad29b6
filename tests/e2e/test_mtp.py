"""`--speculative-config '{"method": "mtp"}'`, as a user sees it."""

import pytest

from tests.harness.stack import Stack
from tests.worker.backends.stepping import random_tokens
from tests.worker.models.tiny_mtp import write_foreseeing_mtp

pytestmark = pytest.mark.slow

MTP = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Deep enough that a guess costs far less than a step."""
    kinds = ["linear_attention", "full_attention"] * 16
    sizes = {"num_hidden_layers": len(kinds), "layer_types": kinds, "intermediate_size": 3072}
    path = tmp_path_factory.mktemp("qwen3.5")
    return write_foreseeing_mtp(path, "qwen3.5", with_tokenizer=True, **sizes)


@pytest.fixture(scope="module")
def plain(folder, tmp_path_factory):
    return served(folder, tmp_path_factory.mktemp("logs"), "--no-speculation")[0]


def served(folder, logs, *flags):
    """The answer, and how many guesses were verified and accepted. The penalty prevents loops."""
    with Stack(logs, model=str(folder)) as stack:
        stack.serve("--served-model-name", "tiny", "--kv-cache-memory", "64MiB", *flags)
        reply = stack.client.completions.create(
            model="tiny",
            prompt=random_tokens(600),
            max_tokens=80,
            temperature=0,
            presence_penalty=2,
            logprobs=2,
        )
        stack.wait_until_idle()
        counts = (f"stanchion_worker_{kind}_tokens_total" for kind in ("drafted", "accepted"))
        return (reply.choices, reply.system_fingerprint), *map(stack.metric, counts)


def test_a_layer_that_is_right_has_its_drafts_accepted(folder, plain, tmp_path):
    answer, num_drafted, num_accepted = served(folder, tmp_path, *MTP)
    assert answer == plain
    assert num_accepted > num_drafted / 2


def test_two_ranks_guess_together(folder, tmp_path):
    _, num_drafted, num_accepted = served(folder, tmp_path, *MTP, "--tensor-parallel-size", 2)
    assert num_accepted > num_drafted / 2


@pytest.mark.slow
def test_two_stages_guess_and_answer_as_one_rank_does(folder, plain, tmp_path):
    answer, num_drafted, num_accepted = served(folder, tmp_path, *MTP, "-pp", 2)
    assert answer == plain
    assert num_accepted > num_drafted / 2
