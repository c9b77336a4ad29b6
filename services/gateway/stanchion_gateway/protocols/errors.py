"""OpenAI's error shape, which is the server's own wherever a protocol has no other."""

from typing import Any

from stanchion_shared.errors import Problem

INTERNAL_ERROR = Problem(
    500, "internal_error", "The gateway failed on this request; its log has the cause."
)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(problem: Problem) -> dict[str, Any]:
    fallback = "server_error" if problem.status >= 500 else "invalid_request_error"
    kind, message = _TYPES.get(problem.status, fallback), problem.message
    return {
        "error": {"message": message, "type": kind, "param": problem.param, "code": problem.code}
    }
