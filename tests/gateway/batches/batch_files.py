"""Batch inputs, and the waiting and reading that every test of a batch does."""

import json

from tests.harness.servers import wait_until

URL = "/v1/completions"


def request_line(number, **body):
    body = {"prompt": f"Größe {number}", "max_tokens": 2, "seed": number, **body}
    line = {"custom_id": f"r{number}", "method": "POST", "url": URL, "body": body}
    return json.dumps(line, ensure_ascii=False) + "\n"


def request_lines(count, **body):
    return "".join(request_line(number, **body) for number in range(count))


def custom_ids(count):
    return sorted(f"r{number}" for number in range(count))


def parse(text):
    return [json.loads(line) for line in text.split("\n") if line]


def submit(client, text, **options):
    file = client.files.create(file=("in.jsonl", text.encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=URL, completion_window="24h", **options
    )


def wait_for(client, batch, condition):
    def check():
        latest = client.batches.retrieve(batch.id)
        return condition(latest) and latest

    return wait_until(check, "the batch")


def has_ended(batch):
    return batch.status in ("completed", "failed", "expired", "cancelled")


def results(client, file_id):
    return parse(client.files.content(file_id).text) if file_id else []
