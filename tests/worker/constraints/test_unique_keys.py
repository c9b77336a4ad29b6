import json
import random

import pytest

from stanchion_worker.constraints.unique_keys import JsonPlace, QuotedTokens

TOKENS = [
    *(bytes([byte]) for byte in b'{}[]:,"\\ab1'),
    b'a"',
    b'b":',
    b'"a"',
    b',"a":',
    b'""',
    b"ab",
]


def has_repeated_key(text):
    found = []

    def check(pairs):
        found.append(len(dict(pairs)) < len(pairs))

    json.loads(text, object_pairs_hook=check)
    return any(found)


def random_json(rng, depth=0):
    text = json.dumps(rng.choice(["", "a", "b", "ab", 'a"', "{,", "\\"]))
    if depth == 3 or rng.random() < 0.2:
        return text
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    if rng.random() < 0.3:
        return f"[{','.join(items)}]"
    return "{" + ",".join(f"{random_json(rng, 3)}:{item}" for item in items) + "}"


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_tokens_that_repeat_a_key_are_found(seed):
    rng, quoted = random.Random(seed), QuotedTokens(TOKENS)
    for _ in range(100):
        text, place = random_json(rng).encode(), JsonPlace()
        assert place.after(text).has_repeat == has_repeated_key(text)
        for index in range(len(text)):
            for token_id, token in enumerate(TOKENS):
                if text.startswith(token, index) and not place.has_repeat:
                    assert (token_id in quoted.repeating(place)) == place.after(token).has_repeat
            place = place.after(text[index : index + 1])
