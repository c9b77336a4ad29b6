"""Real xgrammar matchers inside the step loop, on the fake backend."""

import threading

import pytest
import xgrammar

from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.checkpoint import model_files
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.constraints.matcher import Matcher
from tests.harness.servers import MODEL
from tests.worker.rig import Rig

YES_OR_NO = GrammarSpec("regex", "yes|no")
DIGITS = GrammarSpec("regex", "[0-9]{30}")
FORCED = GrammarSpec("regex", "the quick brown fox jumps over the lazy dog [0-9]")
PRICE = GrammarSpec("regex", r'\{"price": [0-9]{1,9}\}')
UNEVEN = GrammarSpec("regex", "no|yes, if the weather holds|1|12500")
PROMPT = [100, 200]


@pytest.fixture(scope="module")
def assets():
    return read_assets(model_files.locate(MODEL, None), 49152, None)


@pytest.fixture(scope="module")
def make_rig(assets):
    compiler = xgrammar.GrammarCompiler(tokenizer_info(assets))
    specs = (YES_OR_NO, DIGITS, FORCED, PRICE, UNEVEN)
    blobs = {spec: pack_grammar(compiler.compile_regex(spec.source)) for spec in specs}
    blobs[GrammarSpec("regex", "corrupt")] = b"not a grammar"
    return lambda **options: Rig(assets=assets, grammar_blobs=blobs, **options)


@pytest.fixture(scope="module")
def text(assets):
    token_bytes = read_vocabulary(assets).token_bytes
    return lambda token_ids: b"".join(token_bytes[id_] for id_ in token_ids).decode()


@pytest.mark.parametrize("max_tokens", [1, 2, 4])
def test_the_last_allowed_token_completes_the_grammar(make_rig, text, max_tokens):
    rig = make_rig()
    ids = [rig.add(PROMPT, max_tokens, grammar=YES_OR_NO, sampling=Sampling(s)) for s in range(20)]
    rig.finish()
    assert {text(rig.tokens(id_)) for id_ in ids} == {"yes", "no"}
    assert {rig.finish_reason(id_) for id_ in ids} == {"stop"}


@pytest.mark.parametrize("grammar", [PRICE, UNEVEN], ids=["number", "uneven choice"])
def test_a_smaller_max_tokens_gives_a_prefix_of_the_longer_answer(make_rig, text, grammar):
    rig = make_rig()
    for sampling in map(Sampling, range(12)):
        whole = rig.tokens(rig.run(PROMPT, 99, grammar=grammar, sampling=sampling))
        for max_tokens in range(1, len(whole)):
            cut = rig.run(PROMPT, max_tokens, grammar=grammar, sampling=sampling)
            assert text(whole).startswith(text(rig.tokens(cut)))
            assert rig.finish_reason(cut) == "length" or text(rig.tokens(cut)) == text(whole)


def test_an_answer_goes_on_from_its_given_start_also_when_resumed(make_rig, text):
    rig = make_rig()
    fields = {"grammar": DIGITS, "answer_start": "1" * 20}
    rest = rig.tokens(rig.run(PROMPT, 99, **fields))
    assert len(text(rest)) == 10
    assert rig.tokens(rig.run(PROMPT, 99, output_ids=rest[:4], **fields)) == rest[4:]


def test_a_start_that_the_grammar_does_not_allow_is_refused(make_rig):
    rig = make_rig()
    problem = rig.failures[rig.run(PROMPT, 99, grammar=DIGITS, answer_start="12x")]
    assert (problem.status, problem.param) == (400, "messages")
    assert "no 'x' after '12'" in problem.message


def test_an_answer_that_cannot_be_completed_ends_with_length(make_rig):
    rig = make_rig()
    assert rig.finish_reason(rig.run(PROMPT, 5, grammar=DIGITS)) == "length"


def test_stop_tokens_and_min_tokens_do_not_override_a_grammar(make_rig, text):
    rig = make_rig()
    digits = tuple(range(32, 42))
    attempt_id = rig.run(PROMPT, 99, grammar=DIGITS, stop_token_ids=digits, min_tokens=50)
    assert len(text(rig.tokens(attempt_id))) == 30
    assert rig.finish_reason(attempt_id) == "stop"


def test_a_resumed_sequence_replays_its_tokens_into_the_matcher(make_rig):
    rig = make_rig()
    whole = rig.tokens(rig.run(PROMPT, 99, grammar=DIGITS))
    assert rig.tokens(rig.run(PROMPT, 99, grammar=DIGITS, output_ids=whole[:17])) == whole[17:]


@pytest.mark.parametrize("max_tokens", [9, 16, 99])
def test_drafting_forced_text_changes_no_token(make_rig, max_tokens):
    results = []
    for rig in (make_rig(), make_rig(speculates=False)):
        ids = [rig.run(PROMPT, max_tokens, grammar=FORCED, sampling=Sampling(s)) for s in range(8)]
        results.append([(rig.tokens(id_), rig.finish_reason(id_)) for id_ in ids])
    assert results[0] == results[1]


def test_a_late_mask_sits_out_while_others_go_on(make_rig, monkeypatch):
    rig = make_rig(speculates=False)
    undisturbed = rig.tokens(rig.run(PROMPT, 99, grammar=DIGITS))
    may_go_on, advance = threading.Event(), Matcher.advance

    def stalled(self, token_ids, *arguments):
        if token_ids:
            may_go_on.wait()
        return advance(self, token_ids, *arguments)

    monkeypatch.setattr(Matcher, "advance", stalled)
    late = rig.add(PROMPT, 99, grammar=DIGITS)
    while not rig.outputs[late]:
        rig.step()
    plain = rig.add([300], 40)
    while len(rig.tokens(plain)) < 40:
        rig.step()
    assert len(rig.tokens(late)) == 1
    may_go_on.set()
    rig.finish()
    assert rig.tokens(late) == undisturbed


def test_a_grammar_that_does_not_load_fails_its_sequences_only(make_rig):
    rig = make_rig()
    bad, plain = rig.add(PROMPT, grammar=GrammarSpec("regex", "corrupt")), rig.add(PROMPT)
    rig.finish()
    assert (list(rig.failures), rig.tokens(bad), len(rig.tokens(plain))) == ([bad], [], 4)
