"""The address rules as pure functions. Nothing here opens a connection."""

from ipaddress import ip_address

import pytest

from coderuntime import ConfigError
from coderuntime.capabilities.http.addresses import PrivateHosts, is_public
from coderuntime.capabilities.http.urls import parse

NOT_PUBLIC = """
0.0.0.0 0.1.2.3 127.9.9.9 10.0.0.1 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 192.0.0.192 198.18.0.1
224.0.0.1 240.0.0.1 255.255.255.255 168.63.129.16 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1
64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1 fc00::1 fe80::1 fec0::1 ff0e::1
""".split()  # noqa: SIM905


def test_only_globally_routed_unicast_addresses_are_public():
    assert [text for text in NOT_PUBLIC if is_public(ip_address(text))] == []
    assert all(
        is_public(ip_address(text)) for text in ("93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34")
    )


@pytest.mark.parametrize(
    ("listed", "host", "address", "named", "admitted"),
    [
        ([], "example.com", "93.184.216.34", False, True),
        ([], "10.0.0.1", "10.0.0.1", False, False),
        ([], "10.0.0.1", "10.0.0.1", True, True),
        ([], "localhost", "::1", True, True),
        ([], "localhost", "127.0.0.1", False, False),
        ([], "localhost", "10.0.0.1", True, False),
        ([], "example.com", "10.0.0.1", True, False),
        (["Wiki.Corp."], "wiki.corp", "10.0.0.1", False, True),
        (["wiki.corp"], "other.corp", "10.0.0.1", True, False),
        (["10.2.0.0/16", "::1"], "any.corp", "10.2.3.4", False, True),
        (["10.2.0.0/16", "::1"], "any.corp", "10.3.0.1", False, False),
        (["[::1]"], "[::1]", "::1", False, True),
    ],
)
def test_a_private_address_must_be_named(listed, host, address, named, admitted):
    assert PrivateHosts(listed).admits(parse(f"http://{host}"), ip_address(address), named=named) is admitted


@pytest.mark.parametrize(
    "entries", ["wiki.corp", ["http://wiki.corp"], ["wiki.corp:80"], ["*.corp"], ["10.0.0.1/8"]]
)
def test_a_malformed_list_is_refused(entries):
    with pytest.raises(ConfigError, match="private_hosts"):
        PrivateHosts(entries)
