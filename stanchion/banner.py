"""Says, once the models have loaded, where they are served and what to try."""

import asyncio
import json
import logging
import shlex

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.wire.cards import Card

log = logging.getLogger(__name__)


async def announce(gateway: GatewayService, url: str, settings: GatewaySettings) -> None:
    """A gateway that awaits no models of its own names those of its fleet."""
    while gateway.missing() or not gateway.cards():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    cards = {card.model: card for card in gateway.cards()}
    names = [name for name in settings.await_models if name in cards] or sorted(cards)
    serving = f"Serving {', '.join(names)} at {url}/v1"
    if settings.uds:
        serving += f" on the socket {settings.uds}"
    if settings.log_format == "json":
        log.info("%s", serving)
        return
    invitation = "Try" if settings.uds else f"Open {url}/ in a browser, or try"
    commands = "".join(f"  {_curl(cards[name], url, settings)}\n" for name in names)
    print(f"\n{serving}. {invitation}:\n\n{commands}", flush=True)


def _curl(card: Card, url: str, settings: GatewaySettings) -> str:
    socket = f" --unix-socket {shlex.quote(str(settings.uds))}" if settings.uds else ""
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.has_keys else ""
    if card.speech:
        fields = f"--form-string {shlex.quote(f'model={card.model}')} -F file=@speech.wav"
        return f"curl{socket} {url}/v1/audio/transcriptions{key} {fields}"
    route, body = _first_request(card)
    data = shlex.quote(json.dumps({"model": card.model, **body}))
    return f"curl{socket} {url}{route} -H 'Content-Type: application/json'{key} -d {data}"


def _first_request(card: Card) -> tuple[str, dict[str, object]]:
    if card.encoder is None:
        # Left to its defaults, a small model may ramble until its context is full.
        limits = {"temperature": 0.3, "max_tokens": 100}
        messages = [{"role": "user", "content": "Tell me a joke"}]
        return "/v1/chat/completions", {"messages": messages, **limits}
    if card.encoder.task == "embed":
        return "/v1/embeddings", {"input": "Hello"}
    if card.encoder.width > 1:
        return "/classify", {"input": "Hello"}
    return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr", "In France"]}
