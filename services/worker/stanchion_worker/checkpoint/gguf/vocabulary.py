"""A GGUF file's tokens: which are control tokens, and which end an answer."""

from dataclasses import dataclass
from typing import Any

import msgspec
from gguf import TokenType

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import Header

_PREFIX = "tokenizer.ggml."
# A file has one id for the end of text, and a model often several. llama.cpp knows these by text.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class Settings(msgspec.Struct, frozen=True):
    """The keys under tokenizer.ggml."""

    model: str
    tokens: list[str]
    pre: str | None = None
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    composes: bool | None = msgspec.field(default=None, name="normalizer.nfc")
    prepend_scheme: str | None = msgspec.field(default=None, name="metaspace.prepend_scheme")


@dataclass(frozen=True)
class Vocabulary:
    settings: Settings
    tokens: list[str]  # all different, and without the padding at the end
    types: list[TokenType]  # NORMAL, BYTE, USER_DEFINED or CONTROL
    end_ids: list[int]

    def text(self, token_id: int | None) -> str | None:
        """Files state -1, signed or not, for a token that the model lacks."""
        if token_id is None or not 0 <= token_id < len(self.tokens):
            return None
        return self.tokens[token_id]


def read_vocabulary(header: Header) -> Vocabulary:
    settings = _read_settings(header)
    tokens = list(settings.tokens)
    stated = settings.token_type or [TokenType.NORMAL] * len(tokens)
    types, seen = [], set()
    for token_id, (token, kind) in enumerate(zip(settings.tokens, stated, strict=True)):
        padding = f"[PAD{token_id}]"
        if token in seen or token in ("", padding):
            tokens[token_id], kind = padding, TokenType.UNUSED
        seen.add(token)
        types.append(kind)
    while types and types[-1] == TokenType.UNUSED:
        del tokens[-1], types[-1]

    end_ids = _end_ids(settings, tokens, types)
    texts = {TokenType.NORMAL, TokenType.BYTE, TokenType.USER_DEFINED}
    if settings.model == "gemma4":  # its converter relabels control tokens for llama.cpp's parser
        texts.remove(TokenType.USER_DEFINED)
    kinds = [TokenType(kind) if kind in texts else TokenType.CONTROL for kind in types]
    for token_id in end_ids:
        kinds[token_id] = TokenType.CONTROL
    return Vocabulary(settings, tokens, kinds, end_ids)


def _read_settings(header: Header) -> Settings:
    given: dict[str, Any] = {
        key.removeprefix(_PREFIX): value
        for key, value in header.metadata.items()
        if key.startswith(_PREFIX)
    }
    if not given.get("tokens"):
        raise StartupError(f"{header.path} holds no vocabulary; convert it with its tokenizer")
    defaults = _SENTENCEPIECE_IDS if given.get("model") == "llama" else {}
    try:
        settings = msgspec.convert(defaults | given, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"{header.path} has a faulty tokenizer.ggml key ({error}); convert the model again"
        ) from None
    for key, values in (("token_type", settings.token_type), ("scores", settings.scores)):
        if values and len(values) != len(settings.tokens):
            raise StartupError(
                f"{header.path} has {len(settings.tokens)} tokens and {len(values)} values in "
                f"{_PREFIX}{key}; convert the model again"
            )
    return settings


def _end_ids(settings: Settings, tokens: list[str], types: list[int]) -> list[int]:
    by_text = {
        token: token_id
        for token_id, token in enumerate(tokens)
        # To Qwen and Gemma, </s> is a tag of HTML.
        if token in _END_TOKENS or (token == "</s>" and types[token_id] == TokenType.CONTROL)
    }
    stated = {settings.eos_token_id, settings.eot_token_id, settings.eom_token_id}
    ids = {each for each in stated if each is not None and 0 <= each < len(tokens)}
    ids |= set(by_text.values())
    if by_text.keys() >= {"<|end|>", "<|return|>", "<|call|>"}:
        ids.remove(by_text["<|end|>"])  # gpt-oss ends its thinking with it, and then answers
    return sorted(ids)
