import pytest

from stanchion.bench.reply_reader import ReplyReader, RequestFailedError
from tests.stanchion.bench.fake_server import event, text_event, usage

END = text_event("", "length") + event(choices=[], usage=usage(5, 7, 4)) + b"data: [DONE]\n\n"


def read(*pieces):
    """The request leaves at time 0, and the pieces come at times 1, 2, 3 and so on."""
    reader = ReplyReader(0)
    for now, piece in enumerate(pieces, 1):
        reader.feed(piece, now)
    return reader.finish()


def test_tokens_are_counted_from_usage_and_not_from_events():
    reply = read(text_event("a"), text_event("b c d"), text_event("e f g"), END)
    assert (reply.num_prompt_tokens, reply.num_output_tokens, reply.num_cached_tokens) == (5, 7, 4)
    assert reply.arrivals == [1, 2, 3]
    assert reply.per_token_s == (4 - 1) / 6


def test_events_without_text_are_not_tokens():
    role = event(choices=[{"delta": {"role": "assistant", "content": None}}])
    thought = event(choices=[{"delta": {"reasoning_content": "hm"}}])
    reply = read(role, b": ping\n\n", thought, text_event(""), text_event("a"), END)
    assert reply.first_token_s == 3
    assert reply.arrivals == [3, 5]


def test_answer_without_text_arrives_when_it_finishes():
    assert read(text_event(""), END).first_token_s == 2


def test_burst_is_measured_alike_as_one_event_or_as_several():
    assert read(text_event("a") + text_event("b"), END) == read(text_event("ab"), END)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_stream_may_be_cut_anywhere(line_end):
    stream = ('data:{"choices":[{"text":"東京"}]}\n\n'.encode() + END).replace(b"\n", line_end)
    for cut in range(len(stream)):
        reply = read(stream[:cut], stream[cut:])
        assert (len(reply.arrivals), reply.num_output_tokens) == (1, 7)


def test_usage_may_ride_on_the_last_choice_as_in_llama_cpp():
    reply = read(text_event("a"), text_event("b", "length", usage=usage(3, 2)))
    assert (reply.num_output_tokens, reply.num_cached_tokens, reply.running_counts) == (2, None, [])


def test_running_counts_are_kept_when_every_event_has_one():
    pieces = [text_event("x", usage=usage(5, count)) for count in (1, 4, 7)]
    assert read(*pieces, END).running_counts == [1, 4, 7]


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (text_event("a"), "before any finish_reason"),
        (text_event("a", "stop"), "no usage"),
        (event(error={"message": "out of memory"}) + END, "in an error: out of memory"),
        (b"data: <html>\n\n" + END, "unreadable event.*<html>"),
    ],
)
def test_broken_stream_is_a_failure(stream, message):
    with pytest.raises(RequestFailedError, match=message):
        read(stream)
