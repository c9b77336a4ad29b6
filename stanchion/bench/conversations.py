"""The conversations and schemas of the workloads that need real text."""

import random
from typing import Any

from stanchion.bench.payloads import Request, chat

_STRING = {"type": "string"}
_LONG_KEYS = (
    "customer_has_confirmed_the_shipping_address",
    "payment_was_authorised_by_the_issuing_bank",
    "every_ordered_item_is_available_in_the_warehouse",
    "parcel_requires_a_signature_upon_delivery",
    "order_qualifies_for_free_standard_shipping",
    "customs_declaration_has_been_attached_to_the_parcel",
    "customer_asked_for_the_order_to_be_gift_wrapped",
    "invoice_has_been_sent_to_the_billing_address",
)
_NAMES = ("Alice", "Bruno", "Clara", "David", "Elena", "Frank", "Grace", "Henry")
_LOG_ENTRY = (
    "On day {day} of the voyage, {name} counted {crates} crates of apples in the hold of the ship. "
    "The wind had turned to the north during the night, and the crew spent the morning mending "
    "the smaller sails. At noon the cook reported that {barrels} barrels of fresh water remained, "
    "which was enough to reach the islands if the weather held. {name} wrote the figures in the "
    "log, checked the compass against the sun, and ordered a course two points further east. "
    "Toward evening a fishing boat came alongside and traded a basket of herring for some rope. "
    "Its captain warned of a sandbank near the harbour and advised them to wait for the high tide. "
    "{name} thanked him, doubled the watch, and went below to study the charts until midnight."
)
# By kind, since a draft model finds some far easier than others.
_EVERYDAY_PROMPTS = {
    "explanation": (
        "Why is the sky blue during the day but red at sunset?",
        "How do vaccines work?",
        "What causes inflation, and who suffers most from it?",
        "Why did the Roman Empire fall?",
    ),
    "advice": (
        "I keep waking up at 3 a.m. What can I do to sleep better?",
        "I have eggs, rice and a few carrots. What could I cook tonight?",
        "How should I prepare for my first job interview?",
        "Plan two days in Lisbon for a family with small children.",
    ),
    "writing": (
        "Write a short story about a lighthouse keeper who finds a letter.",
        "Write an email to my landlord about a tap that has been leaking for a week.",
        "Write a toast for my sister's wedding.",
        "Write a product description for a lightweight hiking tent.",
    ),
    "technical": (
        "Write a Python function that counts the words in a file, and explain it.",
        "What is the difference between a process and a thread?",
        "How do I undo my last commit in git?",
        "A train covers 180 km in 2.5 hours. What is its speed? Show the steps.",
    ),
}


def everyday(rng: random.Random, temperature: float) -> list[Request]:
    """One of each kind. They have seeds, so that one model's servers write alike texts."""
    return [
        chat(
            [{"role": "user", "content": rng.choice(prompts)}],
            128,
            temperature=temperature,
            top_p=1.0,
            top_k=0,
            seed=rng.randrange(2**31),
        )
        for prompts in _EVERYDAY_PROMPTS.values()
    ]


def solve_equation(rng: random.Random) -> Request:
    factor, term, solution = rng.randint(2, 9), rng.randint(1, 99), rng.randint(-20, 20)
    question = f"How can I solve {factor}x + {term} = {factor * solution + term}?"
    step = _closed_object({"explanation": _STRING, "output": _STRING})
    schema = _closed_object({"steps": {"type": "array", "items": step}, "final_answer": _STRING})
    return _ask_for_json(question, "math_reasoning", schema, max_tokens=64)


def fill_in_checklist(rng: random.Random) -> Request:
    question = f"Order {rng.randint(10_000, 99_999)} is ready. Fill in its checklist as JSON."
    schema = _closed_object({key: {"type": "boolean"} for key in _LONG_KEYS})
    return _ask_for_json(question, "checklist", schema, max_tokens=256)


def rename_in_text(rng: random.Random) -> Request:
    old_name, new_name = rng.sample(_NAMES, 2)
    day, crates, barrels = rng.sample(range(10, 100), 3)
    text = _LOG_ENTRY.format(name=old_name, day=day, crates=crates, barrels=barrels)
    task = f"Repeat the text above word for word, but replace {old_name} with {new_name}."
    return chat([{"role": "user", "content": f"{text}\n\n{task}"}], 160, temperature=0.1)


def _ask_for_json(question: str, name: str, schema: dict[str, Any], max_tokens: int) -> Request:
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": name, "strict": True, "schema": schema},
    }
    messages = [{"role": "user", "content": question}]
    return chat(messages, max_tokens, response_format=response_format)


def _closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
