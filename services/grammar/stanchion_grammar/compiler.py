"""The compiler process's jobs. This module loads xgrammar, and with it torch."""

import re

import msgspec
import xgrammar

from stanchion_grammar.alphabet import Alphabet
from stanchion_grammar.jobs import Compile, LoadVocabulary
from stanchion_grammar.processes.wire import Prepared, Reply
from stanchion_grammar.refusal import GrammarError, shorten
from stanchion_grammar.translation import translate
from stanchion_shared.cards import ModelAssets
from stanchion_shared.errors import Problem
from stanchion_shared.messages import CompiledGrammar, Refused
from stanchion_shared.sequences import GrammarSpec
from stanchion_shared.vocabulary import read_vocabulary
from stanchion_shared.xgrammar_vocabulary import pack_grammar, pack_source, tokenizer_info

_decode_job = msgspec.msgpack.Decoder(LoadVocabulary | Compile).decode
_compilers: dict[str, "Compiler"] = {}  # by assets id

# xgrammar serialises a copy of the whole automaton with every rule: 400 rules take 55 MB and 5 s
# to load. This bound on rules times characters of EBNF keeps it to about 5 MB and 0.1 s.
_MAX_SERIALISED_AREA = 1_000_000

# Fills the caches of numbers and character classes, which every fork then inherits.
_WARM_UP = GrammarSpec("json_schema", r'{"items": {"anyOf": [true, {"pattern": "^\\d\\s\\w$"}]}}')

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def handle(encoded_job: bytes) -> Reply:
    job = _decode_job(encoded_job)
    if isinstance(job, LoadVocabulary):
        _compilers[job.assets_id] = Compiler(job.assets)
        _compilers[job.assets_id].compile(_WARM_UP)
        return Prepared()
    try:
        return CompiledGrammar(_compilers[job.assets_id].compile(job.spec))
    except GrammarError as error:
        message = str(error).encode(errors="replace").decode()
        return Refused(Problem(400, "invalid_grammar", message))


class Compiler:
    def __init__(self, assets: ModelAssets) -> None:
        self._alphabet = Alphabet(read_vocabulary(assets).token_bytes)
        # One thread, so that a compile takes at most one core from decoding.
        self._xgrammar = xgrammar.GrammarCompiler(
            tokenizer_info(assets), max_threads=1, cache_enabled=False
        )

    def compile(self, spec: GrammarSpec) -> bytes:
        """Returns the blob that a worker loads."""
        try:
            ebnf = translate(spec, self._alphabet)
            # Even where only the source is sent, this bounds what it can cost a worker.
            compiled = self._xgrammar.compile_grammar(ebnf)
        except RecursionError:
            raise GrammarError("The grammar is nested too deeply.") from None
        except RuntimeError as error:  # xgrammar's, about a Lark grammar or a structural tag
            reason = shorten(_LOG_PREFIX.sub("", str(error)).strip(), 300)
            raise GrammarError(f"The grammar is not valid: {reason}") from None
        expanded = str(compiled.grammar)
        is_small = expanded.count("\n") * len(expanded) <= _MAX_SERIALISED_AREA
        return pack_grammar(compiled) if is_small else pack_source(ebnf)
