"""Real gateways and a scheduler in one process, with workers that say which adapter they have."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.results import answer_observed
from stanchion_gateway.batches.runner import BatchRunner
from stanchion_gateway.conversations.requests import Conversations
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.http.app import create_app
from stanchion_gateway.keys.keyring import Key, Keyring, digest_of
from stanchion_gateway.pipeline.metering import Meter
from stanchion_gateway.pipeline.observation import Observer
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.cell import StoredCell
from stanchion_gateway.storage.folder import FolderStorage
from stanchion_scheduler.service import SchedulerService
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.bus import EmbeddedBus
from stanchion_shared.errors import bad_request
from stanchion_shared.hints import MemoryHints
from stanchion_shared.service.base import Service
from stanchion_shared.service.metrics_page import render_local
from stanchion_shared.wire import messages
from stanchion_shared.wire.adapters import ADAPTERS, Adapter
from tests.gateway.fake_fleet import EOS, served_model, smol_codec, tokens_of
from tests.harness.servers import eventually

KEYS = {
    "admin": Key("admin", "admin", is_admin=True),
    "user": Key("user", "user"),
    "base-only": Key("base-only", "baseonly", models=frozenset({"base"})),
    "sql-only": Key("sql-only", "sqlonly", models=frozenset({"sql"})),
}


class TellingWorker(Service):
    """Its answer is the digest of the sequence's adapter, or the model's name."""

    role = "worker"

    def __init__(self, bus, folders, model="base", modules=None, takes_adapters=True):
        super().__init__(bus)
        self.folders, self.state = folders, "ready"
        self.card, self.assets = served_model(
            model=model,
            boot_id=self.id,
            adapters={name: Adapter(folders[path], path) for name, path in (modules or {}).items()},
            features=frozenset([ADAPTERS] * takes_adapters),
            max_loras=4 * takes_adapters,
            max_num_sequences=64,
        )
        self.num_checks = 0
        self.held = None  # a list, while it answers nothing

    def heartbeat(self):
        card = None if self.state == "loading" else self.card
        beat = self.id, self.role, self.state, self.card.model, card
        return messages.Heartbeat(*beat, adapter_names=tuple(self.card.adapters))

    def receive(self, envelope):
        match message := envelope.message:
            case messages.FetchAssets():
                self.bus.answer(envelope, messages.Assets(self.assets))
            case messages.CheckAdapter(source=source):
                self.num_checks += 1
                if source in self.folders:
                    answer = messages.AdapterChecked(Adapter(self.folders[source], source))
                else:
                    answer = messages.Refused(bad_request(f"{source} is for another model").problem)
                self.bus.answer(envelope, answer)
            case messages.Assign() if self.held is not None:
                self.held.append(message.attempt)
            case messages.Assign():
                self._answer(message.attempt)

    def tick(self):
        for attempt in self.held or ():
            holdings = messages.Holdings(self.id, self.role, [(*attempt.id, 0)])
            self.send(attempt.gateway, holdings)

    def release(self):
        held, self.held = self.held, None
        for attempt in held:
            self._answer(attempt)

    def _answer(self, attempt):
        adapter = attempt.spec.adapter
        token_ids = tokens_of(adapter.digest if adapter else self.card.model)
        output = messages.Output(*attempt.id, 0, [*token_ids, EOS], finish_reason="stop")
        self.send(attempt.gateway, messages.Outputs(self.id, "weights", "fingerprint", [output]))


class Gateway:
    def __init__(self, service, http, stack):
        self.service, self.http, self.stop = service, http, stack.aclose

    async def post(self, path, key="admin", **body):
        return await self.http.post(path, json=body, headers={"x-api-key": key})

    async def get(self, path, key="admin"):
        return await self.http.get(path, headers={"x-api-key": key})

    async def load(self, name, path, **fields):
        return await self.post("/v1/load_lora_adapter", lora_name=name, lora_path=path, **fields)

    async def unload(self, name, **fields):
        return await self.post("/v1/unload_lora_adapter", lora_name=name, **fields)

    async def who(self, model, key="admin"):
        """What answers under that name, or the status of the refusal."""
        reply = await self.post("/v1/completions", key, model=model, prompt="Hi")
        return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code

    async def listed(self, key="admin"):
        return [model["id"] for model in (await self.get("/v1/models", key)).json()["data"]]


class AdaptedFleet:
    def __init__(self, folder, stack):
        self.bus, self.hints, self._stack = EmbeddedBus(), MemoryHints(), stack
        self.folders = {"/sql": "first", "/other": "second"}  # the digest of what each holds
        self.storage = FolderStorage(folder)
        stack.push_async_callback(self.storage.close)
        self.gateways = []

    async def start(self, service):
        self._stack.push_async_callback(service.stop)
        await service.start()
        return service

    async def add_worker(self, state="ready", **options):
        worker = TellingWorker(self.bus, self.folders, **options)
        worker.state = state
        await self.start(worker)
        running = [each.service for each in self.gateways if each.service.state == "ready"]
        await eventually(lambda: all(each.roster.get(worker.id) for each in running))
        return worker

    async def add_gateway(self, **fields):
        settings, stack = GatewaySettings(**fields), AsyncExitStack()
        await self._stack.enter_async_context(stack)
        service = GatewayService(self.bus, settings, StoredCell(self.storage, "adapters.loaded"))
        keyring = Keyring({digest_of(s.encode()): key for s, key in KEYS.items()}, is_open=False)
        pipeline = Pipeline(service, settings, Meter(keyring, self.hints, service.usage))
        pipeline._codecs.get = _known_codec
        archive = Archive(self.storage, settings.max_stored_bytes)
        observer = Observer(service.tracer, service.registry)
        conversations = Conversations(pipeline, observer, self.hints, self.storage, archive.quota)
        app = create_app(conversations, archive, observer, partial(render_local, [service]))
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        post = partial(answer_observed, observer, conversations)
        batches = BatchRunner(archive, post, settings, keyring)
        conversations.background.watch(keyring)
        for stop in (http.aclose, service.stop, batches.stop, conversations.background.stop):
            stack.push_async_callback(stop)
        await service.start()
        for other in self.gateways:
            other.service.enter(other.service.state)  # spares the wait for its next heartbeat
        self.gateways.append(Gateway(service, http, stack))
        return self.gateways[-1]


async def _known_codec(*_):
    """Reading the tokenizer again would be most of each test."""
    return smol_codec()


@asynccontextmanager
async def adapted_fleet(folder):
    async with AsyncExitStack() as stack:
        fleet = AdaptedFleet(folder, stack)
        await fleet.add_gateway()
        await fleet.start(SchedulerService(fleet.bus, fleet.hints, SchedulerSettings()))
        yield fleet
