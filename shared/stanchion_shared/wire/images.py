"""Images in a prompt. An attempt names one by digest, and its worker fetches the bytes."""

import msgspec

IMAGES = "images"  # the feature of workers that honour `SequenceSpec.images`
IMAGE_TEMPLATE = "images"  # a processor's chat template, where the default one writes none


class ImageTraits(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a model takes images."""

    placeholder: str  # the control token that its chat template writes for one
    token_id: int  # of the tokens whose embeddings come from the vision tower
    max_per_prompt: int
    is_two_way: bool = False  # an image's tokens all see each other, so one step computes them


class ImageLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the model's processor makes of one image."""

    text: str  # takes the placeholder's place before the prompt is tokenized
    num_rows: int  # how often that text has `ImageTraits.token_id`
    grid: tuple[int, int] | None = None  # their rows and columns, if rope has an axis for each


class ImageSpan(msgspec.Struct, frozen=True, omit_defaults=True):
    """From an image's first token to its last. Others, such as a row's end, may lie between."""

    digest: str  # `media_digest` of its file
    start: int
    end: int
    grid: tuple[int, int] | None = None  # its layout's
