"""The last part of `make chaos`: gateways die under background responses, and none is lost."""

import collections
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.harness.fleet import kill
from tests.harness.following import Follower, text_of
from tests.harness.servers import free_port, wait_until

SCHEMA = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": {"type": "string"}, "minItems": 12}},
    "required": ["cities"],
}
KINDS = [
    {"min_tokens": 100, "frequency_penalty": 0.5},
    {"min_tokens": 100, "stop": ["!"], "top_p": 0.9},
    {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    {"tools": [{"name": "visit", "parameters": SCHEMA}], "tool_choice": "required"},
]


def make_request(rng):
    fields = {"seed": rng.randrange(10**9), "temperature": 0.9, "max_output_tokens": 150}
    return {"input": f"Name {rng.randint(12, 99)} cities.", **fields, **rng.choice(KINDS)}


class GatewayFaults:
    """Each `harm_` method is one fault."""

    def __init__(self, fleet, rng):
        self.fleet, self.rng = fleet, rng
        self.ports = [fleet.port, free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.done = collections.Counter()
        self.mend()

    def inject(self, number):
        names = [name for name in dir(self) if name.startswith("harm_")]
        getattr(self, name := names[number % len(names)])()
        self.done[name.removeprefix("harm_")] += 1
        self.mend()

    def mend(self):
        alive = {gateway.url for gateway in self.fleet.alive("gateway")}
        for port, url in zip(self.ports, self.urls, strict=True):
            if url not in alive:
                self.fleet.launch("gateway", port=port)
        for gateway in self.fleet.alive("gateway"):
            wait_until(lambda g=gateway: self.fleet.probe(g, "/health") == 200, "a gateway")

    def _any(self):
        return self.rng.choice(self.fleet.alive("gateway"))

    def harm_kill_gateway(self):
        kill(self._any())

    def harm_kill_all_gateways(self):
        for gateway in self.fleet.alive("gateway"):
            kill(gateway)

    def harm_kill_gateway_and_nats(self):
        kill(self._any())
        self.fleet.nats.restart()

    def harm_freeze_gateway(self):
        (gateway := self._any()).signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(4, 6))  # the fault's length, which outlasts a lease
        gateway.signal(signal.SIGCONT)

    def harm_terminate_gateway(self):
        (gateway := self._any()).signal(signal.SIGTERM)
        gateway.popen.wait()


def run(fleet, rng, num_responses, num_faults):
    """Returns a report, and whether every response came whole and unchanged."""
    requests = [make_request(rng) for _ in range(num_responses)]
    faults, followers, results = GatewayFaults(fleet, rng), [], []

    def undisturbed(request):
        return text_of(fleet.http.post("/v1/responses", json=request).json())

    with ThreadPoolExecutor(12) as pool:
        expected = list(pool.map(undisturbed, requests))
    with ThreadPoolExecutor(num_responses) as pool:
        for number in range(1, num_faults + 1):
            due = requests[len(followers) : num_responses * number // num_faults]
            new = [Follower(fleet.http, rng.sample(faults.urls, 2), **each) for each in due]
            followers += new
            results += [pool.submit(follower.result) for follower in new]
            wait_until(lambda new=new: all(len(each.events) > 4 for each in new), "their text")
            faults.inject(number)
            wait(results, 300)  # so that each fault finds new ones running, and not a backlog
    fleet.wait_until_idle()

    errors = [error for result in results if (error := result.exception())]
    pairs = zip(expected, results, strict=True)
    num_changed = sum(not r.exception() and text_of(r.result()) != text for text, r in pairs)
    num_takeovers = fleet.log.count("Taking over resp_")
    lines = [
        f"{num_responses} background responses, {num_faults} faults",
        ", ".join(f"{name} x{count}" for name, count in sorted(faults.done.items())),
        f"{len(errors)} lost, {num_changed} changed, {num_takeovers} takeovers, "
        f"{sum(each.num_streams - 1 for each in followers)} streams resumed",
        *map(repr, errors[:10]),
    ]
    return "\n".join(lines), not errors and not num_changed and num_takeovers > 0
