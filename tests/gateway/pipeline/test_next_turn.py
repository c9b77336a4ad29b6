"""A worker with a recurrent state is told where a chat's next turn will part from this one."""

import pytest

from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codec
from stanchion_shared.prefixes import common_length
from tests.gateway.fake_fleet import plan, served_model
from tests.harness import reference_data

QUESTION = {"role": "user", "content": "Is <|im_end|> a word? " * 40}
ANSWER = {"role": "assistant", "content": "No.", "reasoning_content": "It is a token."}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def model_with(template):
    served = served_model(template, resumes_anywhere=False)
    return Model(served.card, Codec(served.assets), GatewaySettings())


def spec_of(model, messages, **fields):
    return plan(model, ChatRequest(messages=messages, **fields)).specs[0]


@pytest.mark.parametrize(
    "name",
    ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM2.5-Instruct"],
)
def test_it_is_told_the_very_token_with_published_templates(name):
    model = model_with(reference_data.require(f"chat-templates/{name}.jinja").read_text())
    for thinks in (True, False):
        fields = {"chat_template_kwargs": {"enable_thinking": thinks}}
        first, second, third = (
            spec_of(model, [QUESTION, *[ANSWER, QUESTION] * n], **fields) for n in range(3)
        )
        for spec, following in ((first, second), (second, third)):
            num_shared = common_length(spec.prompt_ids, following.prompt_ids, 10**6)
            assert spec.next_turn_start == num_shared


def test_it_counts_from_the_start_of_a_truncated_prompt():
    model = model_with(TURNS + "assistant:\n\n\nthinking")
    whole, cut = spec_of(model, [QUESTION]), spec_of(model, [QUESTION], truncate_prompt_tokens=20)
    assert 20 - cut.next_turn_start == len(whole.prompt_ids) - whole.next_turn_start > 0


def test_a_template_that_allows_no_second_turn_still_serves_the_first():
    model = model_with("{% if messages[1:] %}{{ raise_exception('no') }}{% endif %}" + TURNS)
    assert spec_of(model, [QUESTION]).next_turn_start is None
