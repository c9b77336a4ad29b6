"""A client of a background response, which resumes its stream at whichever gateway answers."""

import contextlib
import itertools
import json

import httpx

from tests.harness.servers import wait_until

ENDS = ("response.completed", "response.incomplete", "response.failed")


def text_of(response):
    """All that the model wrote."""
    return "".join(
        item.get("arguments") or "".join(part["text"] for part in item.get("content", ()))
        for item in response["output"]
    )


class Follower:
    def __init__(self, http, urls, **body):
        self._http, self._urls = http, itertools.cycle(urls)
        self.events, self.num_streams = [], 0

        def create():
            with contextlib.suppress(httpx.TransportError):
                reply = http.post(self._path(), json=body | {"background": True}, timeout=20)
                assert reply.status_code in (200, 503), reply.text
                return reply.json().get("id")

        self.id = wait_until(create, "a gateway to accept it")

    def read(self, until=None):
        """To the end, or until there are that many events."""

        def is_done():
            return len(self.events) == until or (self.events and self.events[-1]["type"] in ENDS)

        def resume():
            query = {"stream": True, "starting_after": len(self.events) - 1}
            with (
                contextlib.suppress(httpx.TransportError),
                self._http.stream("GET", self._path(self.id), params=query, timeout=10) as reply,
            ):
                assert reply.status_code in (200, 503), reply.read()
                self.num_streams += reply.status_code == 200
                for line in reply.iter_lines():
                    event = json.loads(line[6:]) if line.startswith("data: ") else {}
                    if event and event.get("code") != "shutting_down":
                        assert event["sequence_number"] == len(self.events), event
                        self.events.append(event)
                    if is_done():
                        break
            return is_done()

        wait_until(resume, self.id, 600)
        return self

    def result(self):
        """The response, whose text is checked against the stream's."""
        response = self.read().events[-1]["response"]
        assert response["status"] != "failed", response["error"]
        assert "".join(event.get("delta", "") for event in self.events) == text_of(response)
        return response

    def _path(self, *rest):
        return "/".join([next(self._urls), "v1/responses", *rest])
