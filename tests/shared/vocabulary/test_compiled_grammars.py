"""What the worker relies on in xgrammar's masks."""

import pytest
import xgrammar

from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from tests.grammar.fakes import END_OF_TURN, smol_assets
from tests.grammar.matching import Grammar

FREE_TEXT = {"type": "structural_tag", "format": {"type": "any_text"}}


@pytest.mark.parametrize(
    ("kind", "source", "unfinished", "rest"),
    [
        ("json_schema", {"type": "string", "minLength": 2}, '"a', 'b"'),
        ("json_schema", {"type": "string", "maxLength": 100}, '"' + "a" * 99, 'b"'),
        ("json_object", "", '{"', '": 1}'),
        ("regex", r"[\s\S]+", "", "a"),
        ("structural_tag", FREE_TEXT, None, "a"),
    ],
)
def test_blank_tokens_are_never_allowed_but_a_stop_token_at_the_end(kind, source, unfinished, rest):
    blank = {i for i, text in enumerate(read_vocabulary(smol_assets()).token_bytes) if not text}
    assert len(blank) > 1
    grammar = Grammar(kind, source, is_real=True)
    matcher = xgrammar.GrammarMatcher(grammar.compiled)
    if unfinished is not None:
        assert matcher.accept_string(unfinished)
        assert blank.isdisjoint(grammar.allowed(matcher))
    assert matcher.accept_string(rest)
    assert blank.intersection(grammar.allowed(matcher)) == {END_OF_TURN}
