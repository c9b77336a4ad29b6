"""The two kinds of failure that a person gets to read."""

import msgspec


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a request cannot be served, in the terms of OpenAI's error object."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after_s: int | None = None


class RequestError(Exception):
    """Ends one request, and nothing else, with a `Problem`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


class StartupError(Exception):
    """A service cannot start as configured. The message is one line and names the remedy."""


def bad_request(
    message: str, *, param: str | None = None, code: str = "invalid_value"
) -> RequestError:
    return RequestError(Problem(400, code, message, param))


def unavailable(message: str, *, code: str) -> RequestError:
    return RequestError(Problem(503, code, message, retry_after_s=5))
