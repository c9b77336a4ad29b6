"""A served model as every stage sees it, and its refusal of what it cannot do."""

import hashlib
from dataclasses import dataclass, replace

import msgspec

from stanchion_gateway.dialects.selection import with_flags
from stanchion_gateway.pipeline.seeds import Seeds
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codec
from stanchion_shared.dialects.description import Dialect
from stanchion_shared.dialects.known import PLAIN_DIALECT
from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.adapters import Adapter, NamedAdapter
from stanchion_shared.wire.cards import Card, EncoderTraits
from stanchion_shared.wire.speech import SpeechTraits

ADAPTER_MARK = "-lora-"  # in a fingerprint, before the start of the adapter's digest

_RANDOM_SEEDS = Seeds(None)
_WORDS = {
    "generate": "generate text",
    "embed": "make embeddings",
    "classify": "classify texts",
    "score": "score or rerank texts",
    "pool": "pool texts into vectors",
    "transcribe": "transcribe speech",
}


@dataclass(frozen=True)
class Model:
    card: Card
    codec: Codec
    settings: GatewaySettings
    seeds: Seeds = _RANDOM_SEEDS
    adapter: Adapter | None = None
    adapter_name: str = ""

    @property
    def name(self) -> str:
        """As a reply gives it."""
        return self.adapter_name or self.card.model

    @property
    def named_adapter(self) -> NamedAdapter | None:
        return NamedAdapter(self.name, self.card.model, self.adapter) if self.adapter else None

    def with_adapter(self, named: NamedAdapter | None) -> "Model":
        return replace(self, adapter=named.adapter, adapter_name=named.name) if named else self

    def fingerprint(self, of_workers: str = "") -> str:
        """As a reply gives it. Replacing an adapter changes it, as replacing weights does."""
        fingerprint = of_workers or self.card.fingerprint
        return (
            fingerprint + ADAPTER_MARK + self.adapter.digest[:12] if self.adapter else fingerprint
        )

    def dialect(self, template_name: str = "default") -> Dialect:
        own = self.codec.dialects.get(template_name, PLAIN_DIALECT)
        return with_flags(own, self.settings.tool_call_parser, self.settings.reasoning_parser)

    def cache_salt(self, tenant: str, given: str) -> str:
        """Keeps one key's prefixes from another's, and a request's from those of another salt."""
        salts = ["" if self.settings.share_prefix_cache else tenant, given]
        return hashlib.sha256(msgspec.json.encode(salts)).hexdigest()[:32] if any(salts) else ""

    def require_generator(self) -> None:
        if self.card.encoder or self.card.speech:
            raise self._refusal("generate")

    def require_speech(self) -> SpeechTraits:
        if self.card.speech is None or self.adapter:
            raise self._refusal("transcribe")
        return self.card.speech

    def require_encoder(self, work: str) -> EncoderTraits:
        if (traits := self.card.encoder) is None or self.adapter:
            raise self._refusal(work)
        is_able = {
            "embed": traits.task == "embed",
            "classify": traits.task == "score",
            "score": traits.task == "embed" or traits.width == 1,
            "pool": True,
        }
        if not is_able[work]:
            raise self._refusal(work)
        return traits

    def _refusal(self, work: str) -> RequestError:
        if self.adapter:
            nature = f"an adapter of {self.card.model}, and adapters only generate text"
        elif self.card.speech:
            nature = "a speech model; use /v1/audio/transcriptions"
        elif (traits := self.card.encoder) is None:
            nature = "a text generation model; use /v1/chat/completions or /v1/completions"
        elif traits.task == "embed":
            nature = "an embedding model; use /v1/embeddings"
        elif traits.width == 1:
            nature = "a reranking model; use /v1/rerank or /v1/score"
        else:
            nature = f"a classifier with {traits.width} labels; use /classify"
        message = f"The model {self.name} cannot {_WORDS[work]}. It is {nature}."
        return bad_request(message, param="model", code="unsupported_task")
