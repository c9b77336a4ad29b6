"""Every endpoint that takes a task. Each gets its routes, its place in /docs and its batches."""

from stanchion_gateway.protocols import chat, completions, pooling, tokenize
from stanchion_gateway.protocols.adapter import Endpoint
from stanchion_gateway.protocols.completions import CompletionRequest
from stanchion_gateway.protocols.messages import request as messages
from stanchion_gateway.protocols.responses import request as responses

_EITHER = "SageMaker's one route: a chat if the body has `messages`, or else a completion."
ENDPOINTS = (
    chat.ENDPOINT,
    completions.ENDPOINT,
    responses.ENDPOINT,
    *messages.ENDPOINTS,
    Endpoint("invocations", ["/invocations"], [chat.ChatRequest, CompletionRequest], _EITHER),
    *tokenize.ENDPOINTS,
    *pooling.ENDPOINTS,
)
BY_PATH = {path: endpoint for endpoint in ENDPOINTS for path in endpoint.paths}
BATCH_PATHS = tuple(path for path, endpoint in BY_PATH.items() if endpoint.in_batches)
