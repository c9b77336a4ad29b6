"""A chat with images has the token ids that transformers' processor gives it."""

from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.tokenize import TokenizeChatRequest
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.wire.images import ImageTraits
from stanchion_shared.wire.messages import ImageDescribed
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.images.preprocessor import Preprocessor
from tests.gateway.image_fleet import ImageFleet, image_model, image_part
from tests.pictures import SMOLVLM, picture, saved, write_vlm

PICTURES = [picture(0, (96, 64)), picture(1, (30, 90)), picture(2, (64, 64))]
TURNS = [("user", [0, "\nWhat is this?\n", 1]), ("assistant", ["Two."]), ("user", ["And ", 2, 0])]


def chat(part_for):
    def part(given):
        return {"type": "text", "text": given} if isinstance(given, str) else part_for(given)

    return [{"role": role, "content": list(map(part, parts))} for role, parts in TURNS]


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLVLM, "qwen3-vl", "qwen3.5", "gemma3", "mistral3"])
async def test_the_tokens_are_those_of_the_models_processor(tmp_path, monkeypatch, name):
    if name == SMOLVLM:
        folder = Path(snapshot_download(name, allow_patterns=["*.json"]))
    else:
        folder = write_vlm(tmp_path, name)
    ours, files = Preprocessor(folder, {}), [saved(each) for each in PICTURES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assets = read_assets(folder, len(tokenizer), None)

    class Fleet(ImageFleet):
        async def ask(self, choose, question, answer_type):
            return ImageDescribed(ours.prepare(PICTURES[files.index(question.data)]).layout)

    fleet = Fleet()
    fleet.served = image_model(images=ImageTraits(ours.placeholder, ours.token_id, 4)).card, assets
    request = TokenizeChatRequest(messages=chat(lambda index: image_part(files[index])))
    pipeline = Pipeline(fleet, GatewaySettings())
    _, token_ids, _ = await pipeline.tokenize(request.translate(128).task, Caller())

    # AutoProcessor would want torchvision.
    monkeypatch.setattr("stanchion_worker.images.preprocessor._tokenizer_of", lambda *_: tokenizer)
    theirs = Preprocessor(folder, {})._processor
    text = theirs.apply_chat_template(
        chat(lambda _: {"type": "image"}),
        chat_template=assets.chat_templates["default"],
        add_generation_prompt=True,
    )
    made = theirs(text=[text], images=[[PICTURES[i] for i in (0, 1, 2, 0)]], return_tensors="np")
    assert token_ids == made["input_ids"][0].tolist()
