"""What a worker tells the other services about its model."""

import hashlib
from typing import Any, Literal

import msgspec

from stanchion_shared.wire.adapters import Adapter
from stanchion_shared.wire.images import ImageTraits
from stanchion_shared.wire.speech import SpeechTraits


class ModelAssets(msgspec.Struct, frozen=True):
    """All that is needed to turn text into a model's tokens and back."""

    tokenizer_json: str
    vocab_size: int  # the width of the logits, which may exceed the tokenizer's
    eos_token_ids: tuple[int, ...]
    chat_templates: dict[str, str] = {}  # by name: "default", and "tool_use" for a few models
    special_tokens: dict[str, str] = {}  # the template's variables, such as "bos_token"
    response_template: str = ""  # the tokenizer's, as JSON
    markers: tuple[str, ...] = ()  # the control tokens that the model's calls and thinking have

    def digest(self) -> str:
        encoded = msgspec.msgpack.encode(self, order="deterministic")
        return hashlib.sha256(encoded).hexdigest()[:32]


class InputTemplate(msgspec.Struct, frozen=True, omit_defaults=True):
    """How an embedder's text, or a reranker's pair, is put through a chat template."""

    name: str = "default"  # among the assets'
    has_parts: bool = False  # a message's content is a list of parts, and not the text itself
    adds_special_tokens: bool = False  # the tokenizer's, around what the template writes
    variables: dict[str, Any] = {}


class EncoderTraits(msgspec.Struct, frozen=True):
    """What a model yields in place of tokens: one vector for each sequence."""

    task: Literal["embed", "score"]
    width: int  # an embedding's dimensions, or a classifier's labels
    lowercases: bool = False  # its texts, before they are tokenized
    activation: Literal["normalize", "sigmoid"] | None = None  # left to the gateway
    can_shorten: bool = False  # it was trained so that a vector's start is an embedding too
    caches: bool = False  # it is a decoder, whose prefixes can be reused
    labels: tuple[str, ...] = ()  # a classifier's
    problem_type: str = ""  # as transformers names it, if the model has one
    prompts: dict[str, str] = {}  # by name; one goes before a text, or in a system message
    default_prompt: str = ""
    template: InputTemplate | None = None
    joins_pairs: bool = False  # without a template, into one text that nothing divides


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """One loaded model on one worker. A restarted engine has a new `boot_id`."""

    model: str  # the served name
    boot_id: str
    context_length: int
    block_size: int
    num_blocks: int
    # The most tokens of one sequence that the blocks hold, if not simply `pool_tokens`: a window
    # makes them more, and a recurrent state fewer.
    pool_limit: int | None = None
    # If not, it has windows or a recurrent state, and a routing hash that it reports does not imply
    # those before it.
    resumes_anywhere: bool = True
    max_num_sequences: int
    max_step_tokens: int = 512
    generation_defaults: dict[str, float] = {}  # keyed by the API's names, such as "top_p"
    max_output_tokens: int | None = None  # the operator's limit, whatever a request asks for
    features: frozenset[str] = frozenset()
    xgrammar_version: str
    assets_id: str  # `ModelAssets.digest()`, joined with that of any image processor
    weights_id: str  # a sequence resumes only on equal weights and assets
    fingerprint: str  # equal fingerprints give equal arithmetic
    backend: str
    encoder: EncoderTraits | None = None  # None: the model generates text
    adapters: dict[str, Adapter] = {}  # those of --lora-modules, by name
    max_loras: int = 0  # how many adapters one step may use
    images: ImageTraits | None = None
    why_no_images: str = ""  # with the remedy, if the checkpoint has a tower that is not in use
    speech: SpeechTraits | None = None  # if given, it generates only from audio

    @property
    def pool_tokens(self) -> int:
        return self.block_size * self.num_blocks

    @property
    def max_sequence_tokens(self) -> int:
        """The most tokens, prompt and output together, that a sequence can reach here."""
        return min(self.context_length, self.pool_limit or self.pool_tokens)
