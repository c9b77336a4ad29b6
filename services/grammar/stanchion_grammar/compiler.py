"""The compiler process's jobs. This module loads xgrammar, and with it torch."""

import re

import msgspec
import xgrammar

from stanchion_grammar.jobs import Compile, LoadVocabulary
from stanchion_grammar.processes.wire import Prepared, Reply
from stanchion_grammar.refusal import GrammarError, shorten
from stanchion_grammar.translation import translate
from stanchion_shared.errors import Problem
from stanchion_shared.messages import CompiledGrammar, Refused
from stanchion_shared.sequences import GrammarSpec
from stanchion_shared.xgrammar_vocabulary import pack_grammar, tokenizer_info

_decode_job = msgspec.msgpack.Decoder(LoadVocabulary | Compile).decode
_vocabularies: dict[str, xgrammar.TokenizerInfo] = {}

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def handle(encoded_job: bytes) -> Reply:
    job = _decode_job(encoded_job)
    if isinstance(job, LoadVocabulary):
        _vocabularies[job.assets_id] = tokenizer_info(job.assets)
        return Prepared()
    try:
        return CompiledGrammar(pack_grammar(compile_spec(job.spec, _vocabularies[job.assets_id])))
    except GrammarError as error:
        message = str(error).encode(errors="replace").decode()
        return Refused(Problem(400, "invalid_grammar", message))


def compile_spec(spec: GrammarSpec, vocabulary: xgrammar.TokenizerInfo) -> xgrammar.CompiledGrammar:
    # One thread, so that a compile takes at most one core from decoding.
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
    try:
        return compiler.compile_grammar(translate(spec))
    except RecursionError:
        raise GrammarError("The grammar is nested too deeply.") from None
    except RuntimeError as error:
        reason = shorten(_LOG_PREFIX.sub("", str(error)).strip(), 300)
        raise GrammarError(f"The grammar is not valid: {reason}") from None
