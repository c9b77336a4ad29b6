"""The routes that take text: generation, and the tokenizer on its own."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from stanchion_gateway.dispatch.fleet import Fleet
from stanchion_gateway.http.access import tenant_of
from stanchion_gateway.http.body import read_request
from stanchion_gateway.http.delivery import Delivery
from stanchion_gateway.http.errors import json_response
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.json_input import validate
from stanchion_gateway.pipeline.plan import Planner
from stanchion_gateway.protocols.chat import ChatWriter
from stanchion_gateway.protocols.completions import CompletionWriter
from stanchion_gateway.protocols.openai.choices import Json, Writer
from stanchion_gateway.protocols.openai.options import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    ModelRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from stanchion_gateway.protocols.responses.request import ResponsesRequest, as_chat, rename_fields
from stanchion_gateway.protocols.responses.writer import ResponsesWriter
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codecs
from stanchion_shared.errors import RequestError, bad_request

Result = TypeVar("Result")


class _Intake:
    """Takes a request as far as the model that it names, keeping the slow parts off the loop."""

    def __init__(self, fleet: Fleet, settings: GatewaySettings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._codecs = Codecs()

    async def generate(self, http: Request, *shapes: type[ModelRequest]) -> Response:
        request = await self._read(http, shapes)
        return Delivery(self._fleet, partial(self._work, http, request, _plan))

    async def convert(self, http: Request, *shapes: type[ModelRequest]) -> Response:
        return json_response(await self._work(http, await self._read(http, shapes), _convert))

    async def _read(self, http: Request, shapes: tuple[type[ModelRequest], ...]) -> ModelRequest:
        return await read_request(
            http, self._settings, lambda body: validate(_choose_shape(shapes, body), body)
        )

    async def _work(
        self, http: Request, request: ModelRequest, step: Callable[[Planner, Any], Result]
    ) -> Result:
        model = await self._fleet.model(request.model or None)
        codec = await self._codecs.get(model)
        planner = Planner(self._settings, model, codec, tenant_of(http.scope))
        return await asyncio.to_thread(step, planner, request)


def text_routes(fleet: Fleet, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Text"])
    intake = _Intake(fleet, settings)

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completions(http: Request) -> Response:
        return await intake.generate(http, ChatRequest)

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest))
    async def completions(http: Request) -> Response:
        return await intake.generate(http, CompletionRequest)

    @router.post("/v1/responses", openapi_extra=takes(ResponsesRequest))
    async def responses(http: Request) -> Response:
        """Stateless: nothing is stored, so each request carries the whole conversation."""
        return await intake.generate(http, ResponsesRequest)

    @router.post("/invocations", openapi_extra=takes(ChatRequest, CompletionRequest))
    async def invocations(http: Request) -> Response:
        """SageMaker's one route: a chat if the body has `messages`, or else a completion."""
        return await intake.generate(http, ChatRequest, CompletionRequest)

    @router.post("/tokenize", openapi_extra=takes(TokenizeChatRequest, TokenizeTextRequest))
    async def tokenize(http: Request) -> Response:
        """The tokens that the model would be given for a chat or a prompt."""
        return await intake.convert(http, TokenizeChatRequest, TokenizeTextRequest)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(http: Request) -> Response:
        return await intake.convert(http, DetokenizeRequest)

    @router.post("/v1/load_lora_adapter", include_in_schema=False)
    @router.post("/v1/unload_lora_adapter", include_in_schema=False)
    async def lora_adapter() -> Response:
        message = "LoRA is not supported; merge the adapter into the model and serve that."
        raise bad_request(message, code="unsupported_parameter")

    return router


def _choose_shape(shapes: tuple[type[ModelRequest], ...], body: Any) -> type[ModelRequest]:
    """A route with two shapes lists the chat's first."""
    is_chat = isinstance(body, dict) and body.get("messages") is not None
    return shapes[0] if is_chat else shapes[-1]


def _plan(planner: Planner, request: ChatRequest | CompletionRequest | ResponsesRequest) -> Writer:
    if isinstance(request, ChatRequest):
        return ChatWriter(planner.chat(request))
    if isinstance(request, CompletionRequest):
        return CompletionWriter(planner.completion(request), request)
    try:
        return ResponsesWriter(planner.chat(as_chat(request)), request)
    except RequestError as error:
        raise RequestError(rename_fields(error.problem)) from None


def _convert(
    planner: Planner, request: TokenizeChatRequest | TokenizeTextRequest | DetokenizeRequest
) -> Json:
    codec = planner.codec
    if isinstance(request, DetokenizeRequest):
        codec.check_token_ids(request.tokens, "tokens")
        return {"prompt": codec.decode(request.tokens)}
    if isinstance(request, TokenizeChatRequest):
        tokens, _ = planner.encode_chat(request)
    else:
        tokens = planner.encode_text(request.prompt, add_special_tokens=request.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": planner.model.card.context_length,
        "tokens": tokens,
        "token_strs": list(map(codec.token_text, tokens)) if request.return_token_strs else None,
    }
