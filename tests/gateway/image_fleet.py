"""A fake fleet whose model takes images, with SmolVLM's tokenizer.

Its files are text: b"12 cat" is a picture that takes 12 tokens, and any other is broken.
"""

import base64
import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from msgspec.structs import replace

from stanchion_shared.errors import bad_request
from stanchion_shared.wire.cards import ModelAssets
from stanchion_shared.wire.images import ImageLayout, ImageTraits
from stanchion_shared.wire.messages import ImageDescribed
from tests.gateway.fake_fleet import FakeFleet, ServedModel, served_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAITS = ImageTraits("<image>", token_id=49190, max_per_prompt=4)
EDGE = "<fake_token_around_image>"
CAT, DOG = b"3 cat", b"2 dog"


@cache
def smolvlm_assets():
    template = json.loads(Path(hf_hub_download(SMOLVLM, "chat_template.json")).read_text())
    return ModelAssets(
        tokenizer_json=Path(hf_hub_download(SMOLVLM, "tokenizer.json")).read_text(),
        vocab_size=49280,
        eos_token_ids=(2,),
        chat_templates={"default": template["chat_template"]},
    )


def image_model(template=None, **card_fields):
    assets = smolvlm_assets()
    if template is not None:
        assets = replace(assets, chat_templates={"default": template})
    fields = {"images": TRAITS, "assets_id": f"images with {template}"} | card_fields
    return ServedModel(served_model(**fields).card, assets)


def layout_of(data):
    if not (size := data.partition(b" ")[0]).isdigit():
        raise bad_request("The file is no picture.")
    return ImageLayout(f"{EDGE}{'<image>' * int(size)}{EDGE}", int(size))


def shown(data):
    """As it stands in a prompt."""
    return layout_of(data).text


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(source):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    """A chat of one question. Its texts are strings, and its images bytes or parts."""
    content = [image_part(part) if isinstance(part, bytes) else part for part in parts]
    return [{"role": "user", "content": content}]


class ImageFleet(FakeFleet):
    def reset(self):
        super().reset()
        self.served = image_model()
        self.described = []

    async def ask(self, choose, question, answer_type):
        self.described.append(question.data)
        return ImageDescribed(layout_of(question.data))

    @property
    def pictures(self):
        """Those of the latest request, as its worker would fetch them."""
        return [self.media[span.digest] for span in self.specs[0].images]
