"""Rebuilds a model's tokenizer from the vocabulary in its GGUF file."""

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import Header
from stanchion_worker.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from stanchion_worker.checkpoint.gguf.vocabulary import Vocabulary

_SPACE = "\u2581"  # as SentencePiece writes it
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(header: Header, vocabulary: Vocabulary) -> Tokenizer:
    settings = vocabulary.settings
    if settings.model == "llama":
        tokenizer, adds_bos = _sentencepiece(vocabulary, _merges_by_score(vocabulary)), True
    elif settings.model == "gemma4" or (settings.model, settings.pre) == ("gpt2", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(vocabulary, _listed_merges(header, vocabulary)), True
    elif settings.model == "gpt2":
        rule = _pre_tokenizer(header, settings.pre)
        tokenizer = _byte_level(vocabulary, _listed_merges(header, vocabulary), rule)
        adds_bos = rule.adds_bos
    else:
        raise StartupError(
            f"{header.path} has a tokenizer of the kind {settings.model!r}, and only gpt2, llama "
            "and gemma4 are supported; serve the model's safetensors"
        )
    # Early files of Gemma 4 wrongly say that it needs none.
    if settings.add_bos_token is not None and settings.model != "gemma4":
        adds_bos = settings.add_bos_token
    _add_whole_tokens(tokenizer, header, vocabulary)
    _frame_texts(tokenizer, vocabulary, adds_bos)
    return tokenizer


def _pre_tokenizer(header: Header, name: str | None) -> PreTokenizer:
    if name is None or name == "default":
        raise StartupError(
            f"{header.path} does not say how its tokenizer splits text (tokenizer.ggml.pre); "
            "get a file that was converted after April 2024"
        )
    if name not in PRE_TOKENIZERS:
        raise StartupError(
            f"{header.path} has the pre-tokenizer {name!r}, which is not supported; serve the "
            f"model's safetensors. Supported are {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]


def _byte_level(
    vocabulary: Vocabulary, merges: list[tuple[str, str]], rule: PreTokenizer
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(_ids(vocabulary), merges, ignore_merges=rule.ignores_merges))
    if rule.composes if vocabulary.settings.composes is None else vocabulary.settings.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> Tokenizer:
    unknown = vocabulary.text(vocabulary.settings.unknown_token_id)
    tokenizer = Tokenizer(
        models.BPE(_ids(vocabulary), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = _prepend_scheme(vocabulary)
    if scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] if scheme == "always" else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _prepend_scheme(vocabulary: Vocabulary) -> str:
    """Whether a space is put before a text's first part, or also after each control token."""
    settings = vocabulary.settings
    if settings.prepend_scheme in ("never", "first", "always"):
        return settings.prepend_scheme
    if settings.model != "llama" or not settings.add_space_prefix:
        return "never"
    # Mistral's templates write the space after this token themselves.
    return "first" if "[INST]" in vocabulary.tokens else "always"


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens)}


def _mergeable(vocabulary: Vocabulary) -> dict[str, int]:
    """No merge may yield a control token, or a client could spell one."""
    types = vocabulary.types
    return {token: i for token, i in _ids(vocabulary).items() if types[i] != TokenType.CONTROL}


def _listed_merges(header: Header, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    if not vocabulary.settings.merges:
        raise StartupError(f"{header.path} lacks tokenizer.ggml.merges; convert the model again")
    known, merges = _mergeable(vocabulary), []
    for merge in vocabulary.settings.merges:
        left, _, right = merge.partition(" ")
        if left in known and right in known and left + right in known:
            merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    known, scores = _mergeable(vocabulary), vocabulary.settings.scores
    made = {token: i for token, i in known.items() if vocabulary.types[i] == TokenType.NORMAL}
    # A file made from tokenizer.json gives all one score, and then the ids keep the order.
    is_scored = bool(scores) and len({scores[i] for i in made.values()}) > 1
    # Of equal scores it takes the leftmost pair, which in a run of spaces has the longest start.
    ranked = sorted(
        (-scores[i] if is_scored else i, -cut, token[:cut], token[cut:])
        for token, i in made.items()
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    )
    return [(left, right) for _, _, left, right in ranked]


def _add_whole_tokens(tokenizer: Tokenizer, header: Header, vocabulary: Vocabulary) -> None:
    architecture = header.metadata.get("general.architecture")
    strips = (architecture, vocabulary.settings.model) == ("phi3", "llama")
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind == TokenType.CONTROL,
                normalized=False,
                rstrip=strips and token not in _PHI3_KEEPS_SPACE_AFTER,
            )
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )


def _frame_texts(tokenizer: Tokenizer, vocabulary: Vocabulary, adds_bos: bool) -> None:
    settings = vocabulary.settings
    marks = {
        name: {"id": name, "ids": [token_id], "tokens": [text]}
        for name, token_id, is_added in (
            ("bos", settings.bos_token_id, adds_bos),
            ("eos", settings.eos_token_id, settings.add_eos_token),
        )
        if is_added and (text := vocabulary.text(token_id))
    }
    if marks:
        single = [piece for piece in ("bos", "$A", "eos") if piece in {*marks, "$A"}]
        second = [f"{piece.replace('$A', '$B')}:1" for piece in single]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=single, pair=single + second, special_tokens=list(marks.values())
        )
