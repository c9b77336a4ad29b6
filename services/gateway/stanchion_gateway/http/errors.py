"""Every failure as a response, in the shape of the protocol that its client speaks."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from stanchion_gateway.http.body import json_response
from stanchion_gateway.pipeline.observation import CLIENT_CLOSED_REQUEST, current_observation
from stanchion_gateway.protocols.errors import INTERNAL_ERROR, error_body
from stanchion_gateway.protocols.registry import BY_PATH
from stanchion_shared.errors import Problem, RequestError


def error_response(
    scope: Scope, problem: Problem, headers: Mapping[str, str] | None = None
) -> Response:
    current_observation().problem = problem
    if problem.retry_after_s is not None:
        headers = {**(headers or {}), "retry-after": str(problem.retry_after_s)}
    is_anthropic = any(name == b"anthropic-version" for name, _ in scope["headers"])
    endpoint = BY_PATH.get(scope["path"], BY_PATH["/v1/messages"] if is_anthropic else None)
    render = endpoint.error_body if endpoint else error_body
    return json_response(render(problem), problem.status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request.scope, error.problem)

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = (
            f"{request.method} {request.scope['path'][:200]} is not served. The base URL of "
            "OpenAI's clients should end in /v1, and that of Anthropic's should not. /docs lists "
            "the routes."
        )
        problem = Problem(error.status_code, code, message)
        return error_response(request.scope, problem, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_CLOSED_REQUEST)

    @app.exception_handler(Exception)
    async def crashed(request: Request, _: Exception) -> Response:
        return error_response(request.scope, INTERNAL_ERROR)  # the server then logs the exception
