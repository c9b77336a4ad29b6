"""How text is split into words before byte-level BPE. A GGUF file holds only the rule's name."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignores_merges: bool = False  # a word that is a token is taken whole
    composes: bool = False  # to Unicode's NFC, which few files state
    adds_bos: bool = False  # in a file that does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek lists the code points that it takes for letters, and they are no class of Unicode's.
_DEEPSEEK_LETTERS = (
    "41-5a 61-7a b5 c0-d6 d8-f6 f8-1ba 1bc-1bf 1c4-293 295-2af 370-373 376 377 37b-37d 37f 386 "
    "388-38a 38c 38e-3a1 3a3-3f5 3f7-481 48a-52f 531-556 10a0-10c5 13a0-13f5 13f8-13fd 1c90-1cba "
    "1cbd-1cbf 1d00-1d2b 1d6b-1d77 1d79-1d9a 1e00-1f15 1f18-1f1d 1f20-1f45 1f48-1f4d 1f50-1f57 "
    "1f59 1f5b 1f5d 1f5f-1f7d 1f80-1fb4 1fb6-1fbc 1fbe 1fc2-1fc4 1fc6-1fcc 1fd0-1fd3 1fd6-1fdb "
    "1fe0-1fec 1ff2-1ff4 1ff6-1ffc 2102 2107 210a-2113 2115 2119-211d 2124 2126 2128 212a-212d "
    "212f-2134 2139 213c-213f 2145-2149 214e 2183 2184 2c00-2c7b 2c7e-2ce4 2ceb-2cee 2cf2 2cf3 "
    "a640-a66d a680-a69b a722-a76f a771-a787 a78b-a78e ab70-abbf fb00-fb06 fb13-fb17 ff21-ff3a "
    "ff41-ff5a 10400-1044f 104b0-104d3 104d8-104fb 10c80-10cb2 10cc0-10cf2 118a0-118df "
    "1e900-1e943"
)


def _any_of(code_points: str) -> str:
    return "[" + re.sub(r"(\w+) ?", lambda number: chr(int(number[1], 16)), code_points) + "]"


def _one_of(*kinds: str) -> tuple[str]:
    return ("|".join([*kinds, _SPACE]),)


def _words_by_case(ending: str = "", only: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_CL100K = PreTokenizer(_one_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _SIGNS))
_O200K = PreTokenizer(_one_of(_words_by_case(_CONTRACTION + "?"), _DIGITS, _SIGNS_AND_SLASHES))
_QWEN2 = PreTokenizer(_one_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS), composes=True)
_QWEN35 = _one_of(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _one_of(_words_by_case(), _DIGIT, _SIGNS_AND_SLASHES)
_KIMI = _one_of(r"\p{Han}+", _words_by_case(_CONTRACTION + "?", r"&&[^\p{Han}]"), _DIGITS, _SIGNS)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?{_any_of(_DEEPSEEK_LETTERS)}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EAST_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    *_one_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)

PRE_TOKENIZERS = {  # by tokenizer.ggml.pre
    name: rule
    for names, rule in {
        "gpt-2 phi-2 exaone4 gigachat mellum trillion granite-docling": PreTokenizer((_GPT2,)),
        "olmo": PreTokenizer((_GPT2,), composes=True),
        "smollm starcoder refact command-r minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
        "dbrx chatglm-bpe": _CL100K,
        "smaug-bpe glm4 glm5": replace(_CL100K, ignores_merges=True),
        "llama-bpe llama3 llama-v3 lfm2 falcon3 midm-2.0": replace(
            _CL100K, ignores_merges=True, adds_bos=True
        ),
        "qwen2 deepseek-r1-qwen megrez": _QWEN2,
        "qwen35": PreTokenizer(_QWEN35, composes=True),
        "gpt-4o llama4 kanana2": replace(_O200K, ignores_merges=True),
        "minimax-m2": replace(_O200K, composes=True),
        "tekken pixtral": PreTokenizer(_TEKKEN, ignores_merges=True, adds_bos=True),
        "kimi-k2": PreTokenizer(_KIMI, ignores_merges=True),
        "deepseek-llm": PreTokenizer(_DEEPSEEK),
        "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
        "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
