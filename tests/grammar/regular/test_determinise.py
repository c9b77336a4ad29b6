import itertools
import random
import re

from stanchion_grammar.regular.determinise import surely_matched
from stanchion_grammar.regular.syntax import parse


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(
            ["a", "b", " ", "[ab]", "[^a]", ".", r"\w", r"\s", "^", "$", r"\b", "(?<!a)"]
        )
    a, b = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    forms = [
        "{}{}",
        "{}{}",
        "({}|{})",
        "({})*{}",
        "({})+?{}",
        "({}){{1,2}}{}",
        "(?={}){}",
        "(?!{}){}",
    ]
    return rng.choice(forms).format(a, b)


def test_the_automaton_of_a_random_regex_agrees_with_python():
    texts = ["".join(chars) for n in range(5) for chars in itertools.product("ab ", repeat=n)]
    rng = random.Random(0)
    for _ in range(150):
        pattern = random_regex(rng, rng.randint(1, 4))
        dfa = surely_matched(parse(pattern))
        for text in texts:
            state = 0
            for char in text:
                edges = () if state is None else dfa.edges[state]
                state = next((target for chars, target in edges if char in chars), None)
            assert (state in dfa.accepting) == bool(re.fullmatch(pattern, text)), (pattern, text)
