"""Every failure, in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stanchion_gateway.pipeline.observation import current_exchange
from stanchion_shared.errors import Problem, RequestError

INTERNAL_ERROR = Problem(
    500, "internal_error", "The gateway failed on this request; its log has the cause."
)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
CLIENT_CLOSED_REQUEST = 499


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_object(problem: Problem) -> dict[str, Any]:
    fallback = "server_error" if problem.status >= 500 else "invalid_request_error"
    return {
        "message": problem.message,
        "type": _TYPES.get(problem.status, fallback),
        "param": problem.param,
        "code": problem.code,
    }


def error_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    current_exchange().problem = problem
    if problem.retry_after_s is not None:
        headers = {**(headers or {}), "retry-after": str(problem.retry_after_s)}
    return json_response({"error": error_object(problem)}, problem.status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error.problem)

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = (
            f"{request.method} {request.scope['path'][:200]} is not served. Clients' base URL "
            "should end in /v1, and /docs lists the routes."
        )
        return error_response(Problem(error.status_code, code, message), error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_CLOSED_REQUEST)

    @app.exception_handler(Exception)
    async def crashed(_: Request, __: Exception) -> Response:
        return error_response(INTERNAL_ERROR)  # the server logs the exception afterwards
