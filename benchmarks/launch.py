"""Times what a user waits for: from launch to the first answer, and the first schema after a rest.

Each round also times `import torch` alone, which is most of a launch and says how fast the host is.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.harness.servers import MODEL
from tests.harness.stack import Stack

# Without the interpreter's orderly exit, for which a launch does not wait either.
IMPORT_TORCH = [sys.executable, "-c", "import os, torch; os._exit(0)"]


def seconds_for(work, *arguments):
    started_at = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started_at


def ask(stack, **fields):
    body = {"messages": [{"role": "user", "content": "Is Paris in France?"}], "temperature": 0}
    stack.http.post("/v1/chat/completions", json=body | fields).raise_for_status()


def launch(stack):
    stack.start("serve", stack.model, "--port", stack.port)
    while stack.processes[0].popen.poll() is None:
        try:
            return ask(stack, max_tokens=1)  # it waits in the server while the model loads
        except httpx.ConnectError:
            time.sleep(0.05)
    sys.exit(stack.log)


def ask_with_schema(stack, key):
    schema = {"type": "object", "properties": {key: {"type": "boolean"}}, "required": [key]}
    wanted = {"name": key, "schema": schema | {"additionalProperties": False}}
    ask(stack, response_format={"type": "json_schema", "json_schema": wanted})


def run_round(model, rest_s):
    times = {"import torch": seconds_for(subprocess.check_call, IMPORT_TORCH)}
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), model=model) as stack:
        times["first answer"] = seconds_for(launch, stack)
        time.sleep(rest_s)
        times["first schema"] = seconds_for(ask_with_schema, stack, "yes")
        times["another schema"] = seconds_for(ask_with_schema, stack, "true")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="one that is on disk")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rest", type=float, default=3, help="seconds before the first schema")
    arguments = parser.parse_args()
    rounds = [run_round(arguments.model, arguments.rest) for _ in range(arguments.rounds)]
    for name in rounds[0]:
        times = [each[name] for each in rounds]
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
