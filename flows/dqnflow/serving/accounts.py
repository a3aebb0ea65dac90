"""Keeping a machine's other users off a server that has no password. Loopback is open to all of them."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"

_Address = tuple[IPv4Address | IPv6Address, int]


class OwnAccountListener(socket.socket):
    """A listening socket that hangs up on all but this user and root. Only Linux says who is calling."""

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        if not is_from_account(connection.getsockname(), peer, {0, os.geteuid()}):
            connection.close()
            raise ConnectionAbortedError  # which asyncio passes over
        return connection, peer


def for_own_account(listener: socket.socket) -> socket.socket:
    """Make a listening socket refuse other users, if the system lists who owns each connection."""
    address = _address(*listener.getsockname()[:2])
    if not any(local == address for local, _, _, _ in _sockets(address[1])):
        return listener
    return OwnAccountListener(fileno=listener.detach())


def is_from_account(server: tuple[Any, ...], client: tuple[Any, ...], accounts: set[int]) -> bool:
    """Whether the connection is open, and its client is of one of the accounts or outside this system, as a browser
    on Windows is to WSL. A closed socket no longer shows its owner."""
    near, far = _address(*server[:2]), _address(*client[:2])
    ends = {(local, remote): (state, uid) for local, remote, state, uid in _sockets(far[1])}
    state, uid = ends.get((far, near)) or ends.get((near, far)) or ("", -1)
    return state == _ESTABLISHED and ((far, near) not in ends or uid in accounts)


def _sockets(port: int) -> Iterator[tuple[_Address, _Address, str, int]]:
    """Both addresses, the state and the owner of each TCP socket that has this port at either end."""
    for table in _TABLES:
        with suppress(OSError):
            for line in table.read_text().splitlines()[1:]:
                if f":{port:04X} " in line:
                    _, local, remote, state, _, _, _, uid, *_ = line.split()
                    yield _parse(local), _parse(remote), state, int(uid)


def _parse(text: str) -> _Address:
    """Parse an address, which the kernel prints as 32-bit words in the machine's byte order."""
    host, port = text.split(":")
    words = (int(host[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(host), 8))
    return _address(b"".join(words), int(port, 16))


def _address(host: str | bytes, port: int) -> _Address:
    found = ip_address(host)
    return getattr(found, "ipv4_mapped", None) or found, port
