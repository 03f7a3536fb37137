"""The nodes' IPv6 addresses, and how an address is written beside a port."""

from __future__ import annotations

IPV6_START = "fd00:77::"
"""A node's IPv6 address is this and the four bytes of its IPv4 one, so either gives its MAC."""
BARE_JOIN = rf"(?<!\[){IPV6_START}a4[cd]:[0-9a-f]{{1,4}}:\d+"
"""A node's address and a port, with only a colon between them."""


def ipv6_for(address: str) -> str:
    a, b, c, d = map(int, address.split("."))
    return f"{IPV6_START}{a << 8 | b:x}:{c << 8 | d:x}"


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def endpoint(host: str, port: object) -> str:
    return f"{bracketed(host)}:{port}"
