"""Finds the address of a client that is behind reverse proxies."""

import ipaddress
from contextlib import suppress

from tiercel.settings import Network


def get_client_address(peer: str, forwarded_for: str, trusted_networks: tuple[Network, ...]) -> str:
    """Return the nearest address outside `trusted_networks`. `peer` is "" on a Unix socket.

    Each proxy appends its peer to X-Forwarded-For, so only the rightmost entries are reliable.
    """
    client = peer
    if trusted_networks:
        with suppress(ValueError):  # An entry that is not an address ends the chain.
            for entry in reversed(forwarded_for.split(",")):
                if client and not _is_trusted(client, trusted_networks):
                    break
                client = str(ipaddress.ip_address(entry.strip().partition("%")[0]))
    return client


def _is_trusted(host: str, trusted_networks: tuple[Network, ...]) -> bool:
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in trusted_networks)
