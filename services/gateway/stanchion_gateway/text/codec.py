"""One model's way with text: its tokenizer, its vocabulary and its chat templates."""

import asyncio
import logging
from codecs import utf_8_decode
from collections.abc import Sequence

from stanchion_gateway.dialects.selection import find_dialects, summary
from stanchion_gateway.text.tokenizer import Tokenizer
from stanchion_shared.dialects.chat_template import ChatTemplate
from stanchion_shared.errors import bad_request
from stanchion_shared.process.heap import release_free_memory
from stanchion_shared.vocabulary.token_bytes import COMMON_MARKERS, read_vocabulary
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.images import ImageTraits

log = logging.getLogger(__name__)

_MAX_CACHED_CODECS = 16
_LEADS = ("\n", "\u2603")  # of which one at least makes no token together with what follows


class Codec:
    def __init__(self, assets: ModelAssets, images: ImageTraits | None = None) -> None:
        image_tokens = (images.placeholder, images.token_id) if images else ()
        self.tokenizer = Tokenizer(assets.tokenizer_json, image_tokens)
        self.vocabulary = read_vocabulary(assets)
        self.eos_token_ids = assets.eos_token_ids
        self.templates = {
            name: ChatTemplate(source, assets.special_tokens, self.tokenizer.controls.alias)
            for name, source in assets.chat_templates.items()
        }
        controls = self.vocabulary.control_tokens
        # As `Vocabulary.token_bytes`, with the control tokens' text.
        self.literal_bytes = [
            controls[token_id].encode() if token_id in controls else piece
            for token_id, piece in enumerate(self.vocabulary.token_bytes)
        ]
        # And for text that no parser will take this model's own markers out of.
        self.plain_bytes = self.vocabulary.token_bytes.copy()
        for token_id, text in controls.items():
            if text in assets.markers and text not in COMMON_MARKERS:
                self.plain_bytes[token_id] = b""
        self.dialects = find_dialects(assets, self.vocabulary)
        self.max_token_bytes = max(map(len, self.literal_bytes))

    def decode(self, token_ids: Sequence[int]) -> str:
        """A whole text, control tokens included."""
        text = b"".join([self.literal_bytes[i] for i in token_ids]).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.adds_prefix_space else text

    def encode_inner(self, text: str, *, keeps_text: bool = False) -> list[int]:
        """Of text that follows other text, so that SentencePiece puts no space before it.

        With `keeps_text`, control-token text stays text.
        """
        encode = self.tokenizer.encode_aliased if keeps_text else self.tokenizer.encode
        if self.vocabulary.adds_prefix_space:
            for lead in _LEADS:
                lead_ids = encode(lead, add_special_tokens=False)
                token_ids = encode(lead + text, add_special_tokens=False)
                if token_ids[: len(lead_ids)] == lead_ids:
                    return token_ids[len(lead_ids) :]
        return encode(text, add_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        """A token on its own. Part of a character is written in OpenAI's way: `bytes:\\xe6`."""
        piece = self.literal_bytes[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        num_tokens = self.vocabulary.num_tokens
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < num_tokens:
                raise bad_request(
                    f"Token ids in {param} must be from 0 to {num_tokens - 1}, got {token_id}.",
                    param=param,
                )


class Detokenizer:
    """A character that spans tokens comes out whole, with its last token."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._partial = b""

    def feed(self, token_id: int) -> str:
        data = self._partial + self._token_bytes[token_id]
        text, num_used = utf_8_decode(data, "replace", False)
        self._partial = data[num_used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class Codecs:
    """Builds each model's codec once, off the event loop, and keeps the recently used ones."""

    def __init__(self) -> None:
        self._builds: dict[tuple[str, ImageTraits | None], asyncio.Future[Codec]] = {}

    async def get(self, card: Card, assets: ModelAssets) -> Codec:
        build = self._builds.pop(key := (card.assets_id, card.images), None)
        if build is None or (build.done() and build.exception()):
            build = asyncio.get_running_loop().run_in_executor(None, _build, assets, card.images)
        self._builds[key] = build
        if len(self._builds) > _MAX_CACHED_CODECS:
            del self._builds[next(iter(self._builds))]
        return await asyncio.shield(build)  # one client's leaving must not fail the others


def _build(assets: ModelAssets, images: ImageTraits | None) -> Codec:
    codec = Codec(assets, images)
    for name, dialect in codec.dialects.items():
        level = logging.WARNING if dialect.problem else logging.INFO
        found = summary(dialect)
        log.log(
            level,
            "Chat template %s: calls %s; thinking %s",
            name,
            found["calls"],
            found["thinking"],
        )
    release_free_memory()
    return codec
