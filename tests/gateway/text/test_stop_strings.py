from hypothesis import given, settings
from hypothesis import strategies as st

from stanchion_gateway.text.stop_strings import StopStrings


def by_rescanning(stops, pieces):
    text = ""
    for piece in pieces:
        text += piece
        if starts := [text.find(stop) for stop in stops if stop in text]:
            return text[: min(starts)], True
    return text, False


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=4),
    st.lists(st.text("abcd", max_size=4), max_size=10),
)
def test_sends_what_a_scan_of_the_whole_text_would(stops, pieces):
    finder, sent = StopStrings(stops), ""
    for piece in pieces:
        sent += finder.feed(piece)
        if finder.match:
            break
    assert (sent + finder.flush(), finder.match is not None) == by_rescanning(stops, pieces)


def test_holds_back_only_what_may_become_a_stop_string():
    finder = StopStrings(["END"])
    assert [finder.feed(piece) for piece in ("Eh, E", "N", "E", "x")] == ["Eh, ", "", "EN", "Ex"]


def test_match_can_be_kept():
    finder = StopStrings(["END"], keep_match=True)
    assert finder.feed("the E") + finder.feed("NDING") == "the END"


def test_match_that_was_passed_over_does_not_stop_later():
    finder = StopStrings(["ab", "abc"])
    assert finder.feed("ab", may_stop=False) + finder.feed("x") == "abx"
    assert finder.match is None
