"""Answers yes or no for many prompts that share a long beginning, which is computed once."""

from stanchion import LLM, SamplingParams

RULES = """You sort the messages that reach a bicycle shop. A message is urgent if someone may be
hurt, if a bicycle is unsafe to ride, or if an order that has been paid for is lost. Questions
about prices, colours and opening hours are not urgent. Thanks and reviews are not urgent.
"""
MESSAGES = [
    "My front brake stopped working on the way down a hill.",
    "Do you have the touring frame in green?",
    "I paid three weeks ago and nothing has arrived.",
    "Are you open on Sundays?",
]

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", enable_prefix_caching=True)
prompts = [f"{RULES}\nMessage: {message}\nIs it urgent, yes or no?\n" for message in MESSAGES]
params = SamplingParams(temperature=0.6, top_p=0.15, max_tokens=1, regex="yes|no")

for message, output in zip(MESSAGES, llm.generate(prompts, params), strict=True):
    print(f"{output.outputs[0].text}\t{output.num_cached_tokens} tokens cached\t{message}")
