"""Compares SmolVLM's answers about pictures with transformers' in float32, in one run.

The two take turns on the same pictures and cores, each from the file to the last token. The server
is timed through HTTP. Also times a second question, and a text stream beside the tower.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from stanchion_shared.process.machine import available_cores
from tests.harness.stack import Stack
from tests.pictures import SMOLVLM, data_url, picture, saved

QUESTION, SECOND_QUESTION = "Can you describe this image?", "Which colours does it have?"
PATIENCE_S = 600

seeds = count()


def new_file():
    """One that no cache holds."""
    return saved(picture(next(seeds), (1024, 768)), "JPEG", quality=90)


def timed(work, *arguments):
    started_at = time.perf_counter()
    return work(*arguments), time.perf_counter() - started_at


def ask(stack, file, question, max_tokens):
    image = {"type": "image_url", "image_url": {"url": data_url(file, "image/jpeg")}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": max_tokens}
    reply = stack.http.post("/v1/chat/completions", json=body, timeout=PATIENCE_S)
    answer = reply.raise_for_status().json()
    return answer["choices"][0]["message"]["content"].strip(), answer["usage"]


def load_reference(options):
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def answer(file, question, max_tokens):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        image = Image.open(io.BytesIO(file))
        inputs = processor([[image]], [prompt], return_tensors="pt", **options)
        (ids,) = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return processor.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()

    return answer


def compare(stack, reference, num_rounds, max_tokens):
    ratios = []
    for _ in range(num_rounds):
        file = new_file()
        (text, usage), ours = timed(ask, stack, file, QUESTION, max_tokens)
        (_, again), second = timed(ask, stack, file, SECOND_QUESTION, 1)
        expected, theirs = timed(reference, file, QUESTION, max_tokens)
        ratios.append(theirs / ours)
        print(
            f"{usage['prompt_tokens']} + {usage['completion_tokens']} tokens: {ours:.2f} s against "
            f"{theirs:.2f} s, {'the same' if text == expected else 'ANOTHER'} answer. A second "
            f"question's first token after {second * 1000:.0f} ms, with "
            f"{again['prompt_tokens_details']['cached_tokens']} of {again['prompt_tokens']} cached"
        )
    print(f"Median: {statistics.median(ratios):.2f} times as fast as transformers")


def stream_gaps(stack, max_tokens, on_first=lambda: None):
    """The seconds between a stream's tokens. It samples, so that no guess speeds it up."""
    body = {"prompt": "Once upon a time", "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"stream": True, "seed": 0, "logprobs": 0}
    times = []
    with stack.http.stream("POST", "/v1/completions", json=body, timeout=PATIENCE_S) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter())
                if len(times) == 1:
                    on_first()
    return [later - earlier for earlier, later in pairwise(times)]


def compare_pace(stack, num_tokens):
    """The tower gets a fifth of the time, so it outlasts the stream."""
    file, pending = new_file(), []
    alone = stream_gaps(stack, num_tokens)
    with ThreadPoolExecutor(1) as client:
        beside = stream_gaps(
            stack, num_tokens, lambda: pending.append(client.submit(ask, stack, file, QUESTION, 1))
        )
        note = " (the picture was answered before the stream ended)" if pending[0].done() else ""
        pending[0].result()
    print(
        f"A text stream: {num_tokens / sum(alone):.0f} tokens/s alone and "
        f"{num_tokens / sum(beside):.0f} beside a tower, {sum(alone) / sum(beside):.0%}; longest "
        f"gaps {max(alone) * 1000:.0f} and {max(beside) * 1000:.0f} ms{note}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64, help="of an answer")
    parser.add_argument("--stream-tokens", type=int, default=1000)
    parser.add_argument("--longest-edge", type=int, default=2048, help="2048 is the model's own")
    parser.add_argument("--threads", type=int, default=available_cores())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    options = {"size": {"longest_edge": arguments.longest_edge}}
    reference = load_reference(options)
    flags = "--threads", str(arguments.threads), "--mm-processor-kwargs", json.dumps(options)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), model=SMOLVLM) as stack:
        stack.serve("--device", "cpu", "--kv-cache-memory", "512MiB", *flags)
        thin = saved(picture(size=(512, 32)), "JPEG")  # of few tiles, to warm both up
        ask(stack, thin, QUESTION, 2)
        reference(thin, QUESTION, 2)
        compare(stack, reference, arguments.rounds, arguments.max_tokens)
        compare_pace(stack, arguments.stream_tokens)


if __name__ == "__main__":
    main()
