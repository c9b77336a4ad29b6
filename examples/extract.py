"""Turns sentences into objects of a pydantic class, which every finished answer satisfies."""

from typing import Literal

from pydantic import BaseModel, Field

from stanchion import LLM, SamplingParams


class Order(BaseModel):
    item: Literal["bicycle", "helmet", "lock"]
    quantity: int = Field(ge=1, le=99)


SENTENCES = ["Please send me 2 helmets.", "I would like to buy 1 lock."]

with LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    chats = [[{"role": "user", "content": f"Write this order as JSON: {s}"}] for s in SENTENCES]
    outputs = llm.chat(chats, SamplingParams(json_schema=Order, temperature=0, max_tokens=100))

for output in outputs:
    print(repr(Order.model_validate_json(output.outputs[0].text)))
