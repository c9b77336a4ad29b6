"""`helm test`: asks each model for an answer under a schema, which takes all four services."""

import json
import os
import sys
import time
from http.client import HTTPConnection
from typing import Any

address, *models = sys.argv[1:]
key = os.environ.get("STANCHION_API_KEY", "").split(",")[0].strip()
answers = [{"ok": True}, {"ok": False}]


def call(path: str, body: object = None) -> Any:
    connection = HTTPConnection(address, timeout=280)
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    text = response.read().decode()
    if response.status == 400 and '"unsupported_task"' in text:
        return None
    if response.status != 200:
        sys.exit(f"{path} answered {response.status}: {text}")
    return json.loads(text)


deadline = time.monotonic() + 120
while absent := set(models) - {model["id"] for model in call("/v1/models")["data"]}:
    if time.monotonic() > deadline:
        sys.exit(f"No worker is ready for {', '.join(absent)}")
    time.sleep(1)

for model in models:
    request = {"model": model, "prompt": "All well?", "max_tokens": 200}
    reply = call("/v1/completions", request | {"structured_outputs": {"json": {"enum": answers}}})
    if reply is None:
        print(f"{model}: is ready, and does not generate text")
        continue
    text = reply["choices"][0]["text"]
    print(f"{model}: {text}")
    if json.loads(text) not in answers:
        sys.exit(f"That answer is not one of {json.dumps(answers)}")
