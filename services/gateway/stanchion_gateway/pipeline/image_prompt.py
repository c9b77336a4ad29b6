"""Puts images into a prompt, as transformers' processors do, and finds them among its tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import IMAGE_MARK, LoadedImage
from stanchion_shared.dialects.description import TemplateTraits
from stanchion_shared.dialects.probes import Plain, as_parts
from stanchion_shared.wire.images import ImageSpan, ImageTraits

# With the newlines that joined it to its neighbours, which a template's parts do not have.
_BETWEEN_TEXTS = re.compile(rf"\n?{IMAGE_MARK.pattern}\n?")

TokensAndSpans = tuple[list[int], tuple[ImageSpan, ...]]


@dataclass(frozen=True)
class PromptImages:
    """Those of one prompt, in its order."""

    model: Model
    images: Sequence[LoadedImage]
    param: str  # the field that holds the prompt

    def count_in(self, aliased_text: str) -> int:
        return aliased_text.count(self._alias(self._traits.placeholder))

    def expand(self, aliased_text: str) -> str:
        """Each placeholder makes way for its image's text. A text's end has the last images."""
        if not self.images:
            return aliased_text
        *texts, last = aliased_text.split(self._alias(self._traits.placeholder))
        pairs = zip(reversed(texts), reversed(self.images), strict=False)
        expanded = [text + self._alias(image.layout.text) for text, image in pairs]
        return "".join([*reversed(expanded), last])

    def encode(self, aliased_text: str, add_special_tokens: bool) -> TokensAndSpans:
        """Of the prompt, or of its end."""
        token_ids = self.model.codec.tokenizer.encode_aliased(
            self.expand(aliased_text), add_special_tokens=add_special_tokens
        )
        return token_ids, self._spans(token_ids, self.count_in(aliased_text)) if self.images else ()

    def expand_ids(self, token_ids: list[int]) -> TokensAndSpans:
        encode, images, expanded = self.model.codec.encode_inner, iter(self.images), []
        placeholder = encode(self._traits.placeholder)
        self.require_placeholders(token_ids.count(placeholder[0]))
        for token_id in token_ids:
            is_image = token_id == placeholder[0]
            expanded += encode(next(images).layout.text) if is_image else [token_id]
        return expanded, self._spans(expanded, len(self.images))

    def require_placeholders(self, num_found: int) -> None:
        """Of a prompt that a client wrote whole."""
        if num_found != len(self.images):
            complaint = (
                f"has {self._traits.placeholder} {num_found} times, for {len(self.images)} "
                "images; write it once for each"
            )
            raise bad_field(self.param, complaint)

    def _spans(self, token_ids: list[int], num_images: int) -> tuple[ImageSpan, ...]:
        """Of the last `num_images`, which are all that these tokens have."""
        wanted, images = self._traits.token_id, self.images[len(self.images) - num_images :]
        places = [place for place, token_id in enumerate(token_ids) if token_id == wanted]
        if len(places) != (num_rows := sum(image.layout.num_rows for image in images)):
            name = self.model.codec.token_text(wanted)
            complaint = (
                f"has the token {name} {len(places)} times, where its images fill {num_rows}"
            )
            raise bad_field(self.param, complaint)
        spans, first = [], 0
        for digest, _, layout in images:
            last = first + layout.num_rows - 1
            spans.append(ImageSpan(digest, places[first], places[last] + 1, layout.grid))
            first = last + 1
        return tuple(spans)

    @property
    def _traits(self) -> ImageTraits:
        assert self.model.card.images is not None
        return self.model.card.images

    @property
    def _alias(self) -> Callable[[str], str]:
        return self.model.codec.tokenizer.controls.alias


def images_in(text: str, loaded: Mapping[int, LoadedImage]) -> list[LoadedImage]:
    return [loaded[int(index)] for index in IMAGE_MARK.findall(text)] if loaded else []


def with_image_parts(
    model: Model, messages: list[Plain], traits: TemplateTraits, loaded: Mapping[int, LoadedImage]
) -> tuple[list[Plain], list[LoadedImage]]:
    """The messages as the template takes them, and their images in order."""
    images: list[LoadedImage] = []

    def split(message: Plain) -> Plain:
        content = message["content"]
        if not (found := images_in(text_of(message), loaded)):
            return as_parts(message) if traits.needs_parts else message
        images.extend(found)
        if message["role"] == "tool" and not traits.takes_result_parts:
            assert model.card.images is not None
            placeholder = model.codec.tokenizer.controls.alias(model.card.images.placeholder)
            return message | {"content": _BETWEEN_TEXTS.sub(lambda _: placeholder, content)}
        return message | {"content": [p for x in as_parts(message)["content"] for p in _split(x)]}

    return list(map(split, messages)), images


def text_of(message: Plain) -> str:
    """Its thinking and its images may have been made parts of its content."""
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def cut_between_images(
    token_ids: list[int], spans: Sequence[ImageSpan], num_kept: int
) -> TokensAndSpans:
    """The last `num_kept` tokens, less the rest of an image that they would begin within."""
    cut = len(token_ids) - num_kept
    cut = max([cut, *(span.end for span in spans if span.start < cut)])
    kept = (replace(x, start=x.start - cut, end=x.end - cut) for x in spans if x.start >= cut)
    return token_ids[cut:], tuple(kept)


def _split(part: Plain) -> list[Plain]:
    if part["type"] != "text":
        return [part]
    parts: list[Plain] = []
    for text in _BETWEEN_TEXTS.split(part["text"])[::2]:
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1]
