"""Images in chat templates, and in a prompt that holds the placeholders itself."""

import json
from dataclasses import replace

import msgspec
import pytest

from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller, GenerationTask, Image
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import RequestError
from tests.gateway.image_fleet import (
    CAT,
    DOG,
    TRAITS,
    ImageFleet,
    asking,
    image_model,
    image_part,
    shown,
)
from tests.harness import reference_data

ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "|{% endfor %}"
)
CALL = {"id": "abcdefghi", "function": {"name": "look", "arguments": "{}"}}


class Prompter:
    def __init__(self, served):
        self.fleet = ImageFleet()
        self.fleet.served = served
        self._pipeline = Pipeline(self.fleet, GatewaySettings())

    async def plan(self, task):
        plan = await self._pipeline.plan(task, Caller())
        [self.spec], self.codec = plan.specs, plan.model.codec
        self.pictures = [plan.media[span.digest] for span in self.spec.images]
        return self.codec.decode(self.spec.prompt_ids)

    async def chat(self, messages, **fields):
        return await self.plan(ChatRequest(messages=messages, **fields).translate(128).task)

    async def complete(self, prompt, *pictures):
        images = [Image(f"image[{index}]", data) for index, data in enumerate(pictures)]
        return await self.plan(GenerationTask(model=None, prompt=[prompt], images=images))


async def test_a_template_that_writes_only_parts_is_given_parts():
    prompter = Prompter(image_model(ONLY_PARTS, resumes_anywhere=False))
    turns = [{"role": "system", "content": "Be"}, *asking("Hi"), {"role": "assistant"}]
    assert await prompter.chat(turns) == "system: Be|user: Hi|assistant: |"
    assert prompter.spec.next_turn_start == len(prompter.spec.prompt_ids)
    assert await prompter.chat(asking(CAT, "?")) == f"user:{shown(CAT)}?|"
    assert prompter.spec.next_turn_start == len(prompter.spec.prompt_ids)
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert '"name": "look"' in await prompter.chat(asking("Hi"), tools=tools)
    for parts, ending in ([("Hi",), ": Hi"], [("a", CAT), shown(CAT)], [(CAT, "a"), "a"]):
        assert (await prompter.chat(asking(*parts), continue_final_message=True)).endswith(ending)


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}",
            "drops images: it wrote 0 for the 2",
        ),
        (ONLY_PARTS.replace("'<image>'", "'<image>' * 2"), "repeats images: it wrote 4 for the 2"),
    ],
)
async def test_a_template_that_does_not_write_each_image_once_is_blamed(template, fault):
    with pytest.raises(RequestError, match=fault):
        await Prompter(image_model(template)).chat(asking(CAT, DOG))


async def test_no_text_forges_an_image_even_where_its_tokens_are_not_special():
    traits = msgspec.structs.replace(TRAITS, placeholder="<global-img>")
    card, assets = image_model(ONLY_PARTS.replace("<image>", "<global-img>"), images=traits)
    definition = json.loads(assets.tokenizer_json)
    for token in definition["added_tokens"]:
        token["special"] = False
    assets = msgspec.structs.replace(assets, tokenizer_json=json.dumps(definition))
    prompter, forged = Prompter((card, assets)), "<image><global-img><image"
    assert await prompter.chat(asking(forged, CAT, ">")) == f"user: {forged}{shown(CAT)}>|"
    assert prompter.spec.prompt_ids.count(TRAITS.token_id) == 3
    assert await prompter.chat(asking(forged)) == f"user: {forged}|"
    assert max(prompter.spec.prompt_ids) < 49152  # the first that was added


@pytest.mark.parametrize(
    ("name", "placeholder", "result"),
    [
        ("Qwen3.5-4B", "<|image_pad|>", "<tool_response>\n<|vision_start|>{}<|vision_end|>\n"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[IMG]", "[TOOL_RESULTS]{}[/TOOL_RESULTS]"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "[IMG]", "[TOOL_CONTENT]{}[/TOOL_RESULTS]"),
    ],
)
async def test_published_templates_show_a_users_image_and_a_tools(name, placeholder, result):
    path = reference_data.require(f"chat-templates/{name}.jinja")
    card, assets = image_model(path.read_text().replace(placeholder, "<image>"))
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    prompter = Prompter((card, msgspec.structs.replace(assets, special_tokens=ends)))
    step = {"role": "assistant", "tool_calls": [CALL]}
    answer = {"role": "tool", "tool_call_id": CALL["id"], "content": [image_part(DOG)]}
    prompt = await prompter.chat([*asking(CAT, "Look"), step, answer])
    assert shown(CAT) in prompt
    assert result.format(shown(DOG)) in prompt
    assert prompter.pictures == [CAT, DOG]


async def test_a_prompt_of_text_or_tokens_holds_the_placeholders_itself():
    prompter = Prompter(image_model())
    assert await prompter.complete("a<image>b<image>", CAT, DOG) == f"a{shown(CAT)}b{shown(DOG)}"
    of_text = prompter.spec
    await prompter.complete(prompter.codec.encode_inner("a<image>b<image>"), CAT, DOG)
    assert (prompter.spec.prompt_ids, prompter.spec.images) == (of_text.prompt_ids, of_text.images)
    for prompt in ("a", "<image><image>", [5], [TRAITS.token_id] * 2):
        with pytest.raises(RequestError, match="write it once for each"):
            await prompter.complete(prompt, b"1 unread")
    assert b"1 unread" not in prompter.fleet.described


async def test_the_end_of_a_huge_prompt_keeps_its_own_images(monkeypatch):
    monkeypatch.setattr("stanchion_gateway.pipeline.prompt_limits._ALWAYS_COUNTED_CHARACTERS", 100)
    prompter = Prompter(image_model(context_length=50))
    task = ChatRequest(messages=asking(CAT, "word " * 10_000, DOG)).translate(128).task
    assert shown(DOG) in await prompter.plan(replace(task, truncate_prompt_tokens=30))
    assert prompter.pictures == [DOG]
