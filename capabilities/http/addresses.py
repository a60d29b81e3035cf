"""Which addresses a request may connect to. No I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from coderuntime import ConfigError
from coderuntime.capabilities.http.urls import Url, valid_host

Address = IPv4Address | IPv6Address

_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# Some Python releases call these global: protocol assignments, tunnels, documentation and Azure's host agent.
_SPECIAL = tuple(
    map(
        ip_network,
        ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20"),
    )
)


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if address not in _UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _SPECIAL)


def literal(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


class PrivateHosts:
    """The names, addresses and ranges that requests may reach although they aren't public."""

    def __init__(self, entries: Sequence[str]) -> None:
        if isinstance(entries, str) or not all(isinstance(entry, str) for entry in entries):
            raise ConfigError('http: private_hosts must be a list such as ["wiki.corp", "10.2.0.0/16"].')
        self._names: set[str] = set()
        self._ranges: list[IPv4Network | IPv6Network] = []
        for entry in entries:
            try:
                host = entry if "/" in entry or literal(entry) else valid_host(entry)
                if "/" in host or literal(host):
                    self._ranges.append(ip_network(host))
                else:
                    self._names.add(host)
            except ValueError:
                raise ConfigError(
                    f"http: {entry!r} in private_hosts is not a host name, an address or a range such as "
                    "10.2.0.0/16. Leave the scheme, port and path to the policy's rules."
                ) from None

    def admits(self, url: Url, address: Address, *, named: bool) -> bool:
        """`named` says that a rule spells out the host.

        That counts only where the spelling fixes the address. Whoever answers for a name in DNS could
        otherwise point it inside the network.
        """
        if is_public(address) or url.host in self._names or any(address in block for block in self._ranges):
            return True
        return named and (literal(url.host) == address or (url.host == "localhost" and address.is_loopback))
