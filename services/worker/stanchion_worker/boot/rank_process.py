"""A rank other than the first: it loads its shard and runs each plan that it is sent.

Its arguments are its rank and the descriptor of a socket to its parent. On the first host that is
its link to the engine. Elsewhere it serves only to tell `Node` that the shard is loaded.
"""

import gc
import logging
import os
import queue
import socket
import sys
import threading
import time
from itertools import count
from pathlib import Path
from typing import NoReturn

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.supervision import EXIT_CANNOT_START
from stanchion_shared.telemetry.logs import configure_logging
from stanchion_worker.boot.generator import load_shard, with_device
from stanchion_worker.boot.pooling import load_pooling_shard
from stanchion_worker.checkpoint.overlay import errors_naming_originals
from stanchion_worker.checkpoint.served_folder import locate_served
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.models.pooling_model import describe, is_pooling
from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.adapter_sharing import AdapterReceiver
from stanchion_worker.ranks.link import (
    Configure,
    Failed,
    Hello,
    Link,
    Loaded,
    Order,
    Start,
    Step,
    send,
    terms_of,
)
from stanchion_worker.runner import Runner
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import Shard

log = logging.getLogger("stanchion_worker.boot.rank_process")

_RETRY_S = 0.5
_TRIES_PER_REMINDER = 120


def _dial(settings: WorkerSettings, folder: Path, rank: int) -> tuple[Link, Start]:
    """Hosts start in any order, so this waits for as long as it takes."""
    address = settings.master_addr, settings.master_port
    hello, tries = Hello(rank, terms_of(settings, folder)), count()
    while True:
        try:
            link = Link(socket.create_connection(address, timeout=5))
            link.connection.settimeout(None)
            send(hello, link)
        except OSError as error:
            if next(tries) % _TRIES_PER_REMINDER == 0:
                log.info("Waiting for the first host at %s:%d (%s)", *address, error)
        else:
            if isinstance(answer := link.receive(), Start):
                return link, answer
            link.close()
            if isinstance(answer, Failed):
                raise StartupError(f"Rank {rank} was turned away: {answer.reason}")
        time.sleep(_RETRY_S)


def _read_orders(link: Link, orders: queue.SimpleQueue[Order]) -> NoReturn:
    """On a thread of its own, so that the engine's end is noticed in a collective too."""
    while isinstance(message := link.receive(), Order):
        orders.put(message)
    os._exit(0)


def _load(settings: WorkerSettings, folder: Path, shard: Shard) -> Runner:
    with errors_naming_originals(folder):
        if is_pooling(folder, settings):
            return load_pooling_shard(settings, folder, describe(folder, settings), shard)
        return load_shard(settings, folder, shard)


def _serve(
    settings: WorkerSettings, folder: Path, rank: int, parent: Link, link: Link, start: Start
) -> NoReturn:
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    reader = threading.Thread(target=_read_orders, args=(link, orders), daemon=True)
    reader.start()
    try:
        device = collectives.claim_device(settings, rank)
        own_host = link.connection.getsockname()[0] if settings.node_rank else start.store_host
        store = collectives.reach_store(start.store_host, start.store_port)
        shard = collectives.join(
            store, rank, settings.num_ranks, own_host, device, settings.pipeline_parallel_size
        )
        runner = _load(settings, folder, shard)
        gc.freeze()
        adapters, modules = None, []
        if isinstance(runner, ModelRunner) and runner.traits.max_loras:
            adapters = AdapterReceiver(runner, lambda answer: send(answer, link))
            modules = runner.fitting.modules
        send(Loaded(runner.traits.arithmetic, modules), *{link, parent})
        log.info("Loaded its shard")
        while True:
            if isinstance(order := orders.get(), Step):
                runner.forward(order.plan)
            elif adapters:
                adapters.take(order)
    except Exception as error:
        is_expected = isinstance(error, StartupError)
        send(Failed(str(error) if is_expected else f"{type(error).__name__}: {error}"), link)
        log.debug("The rank cannot go on", exc_info=True)
        # Leaving first would break the engine's collective, and that error would hide this one.
        reader.join()
        raise


def main() -> NoReturn:
    parent = Link(link_to_parent())
    if not isinstance(given := parent.receive(), Configure):
        os._exit(1)
    settings, rank = WorkerSettings.model_validate_json(given.settings_json), int(sys.argv[1])
    configure_logging(settings, f"rank {rank}")
    try:
        settings = with_device(settings)
        folder = Path(given.folder) if given.folder else locate_served(settings)
        link, start = (
            _dial(settings, folder, rank) if settings.node_rank else (parent, parent.receive())
        )
        if isinstance(start, Start):
            _serve(settings, folder, rank, parent, link, start)
    except StartupError as error:
        log.error("%s", error)
        os._exit(EXIT_CANNOT_START)
    except ConnectionError:
        pass  # the engine has gone
    os._exit(1)


if __name__ == "__main__":
    main()
