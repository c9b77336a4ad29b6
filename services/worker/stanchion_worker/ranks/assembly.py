"""The first rank waits for those on other hosts, and admits only those that agree with it."""

import contextlib
import ipaddress
import logging
import socket

from stanchion_shared.errors import StartupError
from stanchion_worker.ranks.link import Failed, Hello, Link, send

log = logging.getLogger(__name__)

_HELLO_S = 5.0
_REMINDER_S = 60.0


def await_ranks(host: str, port: int, ranks: range, terms: dict[str, str]) -> dict[int, Link]:
    """The port is open only until the last rank has come."""
    links: dict[int, Link] = {}
    with _listen(host, port) as listener:
        # Debian's /etc/hosts gives a host's own name such an address.
        address = listener.getsockname()[0]
        if address != host and ipaddress.ip_address(address).is_loopback:
            log.warning(
                "--master-addr %s is %s on this host, which no other host can reach; "
                "give the address of its network interface",
                *(host, address),
            )
        listener.settimeout(_REMINDER_S)
        while missing := [rank for rank in ranks if rank not in links]:
            log.info("Waiting at %s:%d for ranks %s", host, port, ", ".join(map(str, missing)))
            with contextlib.suppress(TimeoutError, ConnectionError):
                link = Link(listener.accept()[0])
                if (rank := _admit(link, ranks, terms)) is not None:
                    if rank in links:
                        links[rank].close()  # it was restarted while it waited
                    links[rank] = link
    return links


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {host}:{port} ({error.strerror}); --master-addr must be an address "
            "of the host with --node-rank 0, and --master-port must be free there"
        ) from None


def _admit(link: Link, ranks: range, terms: dict[str, str]) -> int | None:
    link.connection.settimeout(_HELLO_S)
    if isinstance(hello := link.receive(), Hello):
        if (objection := _objection(hello, ranks, terms)) is None:
            link.connection.settimeout(None)
            return hello.rank
        log.error("Rank %d was turned away: %s", hello.rank, objection)
        with contextlib.suppress(OSError):
            send(Failed(objection), link)
    link.close()
    return None


def _objection(hello: Hello, ranks: range, terms: dict[str, str]) -> str | None:
    for name, ours in terms.items():
        if (theirs := hello.terms.get(name)) != ours:
            return (
                f"it has {name} {theirs!r} where the first host has {ours!r}; "
                "start every host alike"
            )
    return None if hello.rank in ranks else "the group has no such rank on another host"
