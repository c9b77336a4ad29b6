"""`stanchion doctor`: what is installed, what it would run on, and what stands in the way."""

import asyncio
import contextlib
import logging
import platform
import signal
from collections.abc import AsyncIterator
from importlib import metadata

import msgspec
from pydantic import Field

from stanchion import __version__
from stanchion_shared.bus.nats import NatsBus
from stanchion_shared.errors import StartupError
from stanchion_shared.hints import HintsError
from stanchion_shared.process import machine
from stanchion_shared.process.binding import choose_binding, describe
from stanchion_shared.process.children import describe_exit, signal_child, start_linked_child
from stanchion_shared.process.framing import receive_frame
from stanchion_shared.process.topology import topology_at_start
from stanchion_shared.service.connections import open_bus, open_hints
from stanchion_shared.wire.findings import Finding
from stanchion_shared.wire.speech import SpeechTraits
from stanchion_worker.runner import Device
from stanchion_worker.settings import TokenizerSettings

_PACKAGES = ("torch", "triton", "torch-npu", "transformers", "xgrammar", "nats-py", "redis")
_NATS_TIMEOUT_S = 3
_ANY_VOCAB_SIZE = 2**31  # without the weights, the width of the logits is not known


class DoctorSettings(TokenizerSettings):
    model: str | None = Field(None, description="a model whose way of calling and thinking to show")
    device: Device = Field("auto", description="the device to check")
    step_timeout: float = Field(300, gt=0, description="seconds that the device's check may take")


async def run_doctor(settings: DoctorSettings) -> bool:
    """Prints each finding as it is made. Returns whether all is well."""
    # The bus and Redis would log what the findings say anyway.
    logging.getLogger("stanchion_shared").setLevel(logging.ERROR)
    is_well = True
    async for finding in _examine(settings):
        verdict = "FAIL" if finding.is_problem else "ok"
        print(f"{verdict:<5}{finding.subject:<11}", *finding.text.split(), flush=True)
        is_well &= not finding.is_problem
    return is_well


async def _examine(settings: DoctorSettings) -> AsyncIterator[Finding]:
    yield Finding("stanchion", f"{__version__} on Python {platform.python_version()}")
    yield Finding("packages", ", ".join(_versions()))
    topology = topology_at_start()
    yield Finding(
        "cpu",
        f"{platform.machine()}, {machine.available_memory_bytes() / 2**30:.1f} GiB of memory "
        f"available; a lone worker gets {describe(choose_binding(topology), topology)}",
    )
    async for finding in _examine_device(settings):
        yield finding
    yield await _examine_nats(settings)
    yield await _examine_redis(settings)
    if settings.model is not None:
        for finding in await asyncio.to_thread(_examine_model, settings.model, settings):
            yield finding


def _examine_model(model: str, settings: DoctorSettings) -> list[Finding]:
    """Finds its dialect as a worker and a gateway would."""
    from stanchion_gateway.dialects.selection import find_dialects, summary
    from stanchion_shared.vocabulary.token_bytes import count_tokens, read_vocabulary
    from stanchion_worker.checkpoint.hub import WORD_LIST
    from stanchion_worker.checkpoint.model_files import read_text
    from stanchion_worker.checkpoint.other_tokenizer import locate_served_tokenizer
    from stanchion_worker.checkpoint.tokenizer_files import assets_around
    from stanchion_worker.speech.whisper_config import is_speech, read_config, read_traits

    try:
        folder = locate_served_tokenizer(model, settings)
        if not (path := folder / "tokenizer.json").exists():
            if (folder / WORD_LIST).exists():
                return [Finding("model", f"{model} has only a word list, and so does not chat")]
            raise StartupError(f"{model} has no tokenizer.json; name one with --tokenizer")
        if is_speech(folder):
            return [
                Finding("model", _describe_speech(model, read_traits(folder, read_config(folder))))
            ]
        assets = assets_around(read_text(path), folder, _ANY_VOCAB_SIZE, settings.chat_template)
        vocabulary = read_vocabulary(
            msgspec.structs.replace(assets, vocab_size=count_tokens(assets))
        )
    except (ValueError, LookupError) as error:
        text = f"its tokenizer.json cannot be used ({error}); fetch it again"
        return [Finding("model", text, is_problem=True)]
    except StartupError as error:
        return [Finding("model", str(error), is_problem=True)]
    if not assets.chat_templates:
        return [Finding("model", f"{model} has no chat template; --chat-template gives it one")]
    findings = []
    for name, dialect in find_dialects(assets, vocabulary).items():
        findings.append(Finding("model", f"{model}, with its chat template {name}"))
        for subject, text in summary(dialect).items():
            findings.append(Finding(subject, text, subject == "calls" and bool(dialect.problem)))
    return findings


def _describe_speech(model: str, traits: SpeechTraits) -> str:
    if not traits.language_ids:
        return f"{model} transcribes English speech, and does not chat"
    count = len(traits.language_ids)
    return f"{model} transcribes speech in {count} languages, and does not chat"


def _versions() -> list[str]:
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return versions


async def _examine_device(settings: DoctorSettings) -> AsyncIterator[Finding]:
    child, reader, writer = await start_linked_child(
        "stanchion_worker.boot.diagnosis", settings.device
    )
    try:
        while body := await asyncio.wait_for(receive_frame(reader), settings.step_timeout):
            yield msgspec.msgpack.decode(body, type=Finding)
        code = await asyncio.wait_for(child.wait(), settings.step_timeout)
        ending = describe_exit(code) if code else None
    except TimeoutError:
        ending = f"took more than --step-timeout ({settings.step_timeout:g} s)"
    finally:
        signal_child(child, signal.SIGKILL)
        writer.close()
    if ending:
        text = f"the check {ending}; see that torch imports, and that it suits the device's driver"
        yield Finding("backend", text, is_problem=True)


async def _examine_nats(settings: DoctorSettings) -> Finding:
    bus = open_bus(settings)
    try:
        if not isinstance(bus, NatsBus):
            return Finding("NATS", "not configured; `stanchion serve` needs none")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NATS_TIMEOUT_S):
                while not bus.is_connected:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                return Finding("NATS", "connected")
        return _unreachable("NATS", bus.last_error or f"no answer in {_NATS_TIMEOUT_S} s")
    finally:
        await bus.close()


async def _examine_redis(settings: DoctorSettings) -> Finding:
    if settings.redis_url is None:
        return Finding("Redis", "not configured; `stanchion serve` needs none")
    hints = open_hints(settings)
    try:
        await hints.match([[bytes(16)]])  # a script, which an ACL may forbid where it allows PING
    except HintsError as error:
        return _unreachable("Redis", str(error))
    finally:
        await hints.close()
    return Finding("Redis", "connected, and runs scripts")


def _unreachable(name: str, cause: str) -> Finding:
    remedy = f"start the server, or correct --{name.lower()}-url and its credentials"
    return Finding(name, f"cannot be used ({cause}); {remedy}", is_problem=True)
