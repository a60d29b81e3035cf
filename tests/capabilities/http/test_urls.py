from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coderuntime import Policy
from coderuntime.capabilities.http.urls import parse

pytestmark = pytest.mark.stress

PIECES = [
    *"/\\.:@?#%[] \t\n;&=aZ09-_é。\uff0f\uff20\u200bß", "..", "%2e", "%2F", "%25", "%zz", "0x7f",
    "example.com", "::1", "[::1]", ":80", "xn--",
]  # fmt: skip
soup = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
starts = st.sampled_from(["http://", "HTTPS://", "http://example.com", "https://example.com/", ""])
urls = st.builds(str.__add__, starts, soup | st.text(max_size=20))


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("HTTPS://Example.COM.:443", "https://example.com/"),
        (" http://example.com:0080/a#frag\n", "http://example.com/a"),
        ("http://example.com:443/?", "http://example.com:443/"),
        ("http://example.com/a/%2e%2E/./b/../%61dmin", "http://example.com/admin"),
        ("http://example.com/a%2fb\\c d/100%", "http://example.com/a%2Fb%5Cc%20d/100%25"),
        ("http://example.com/é?q=é&%61=%26", "http://example.com/%C3%A9?q=%C3%A9&a=%26"),
        ("http://Bücher.example/", "http://xn--bcher-kva.example/"),
        ("http://2130706433/", "http://127.0.0.1/"),
        ("http://0x7f.1/", "http://127.0.0.1/"),
        ("http://0177.0.0.1./", "http://127.0.0.1/"),
        ("http://127。0。0。1/", "http://127.0.0.1/"),
        ("http://[::FFFF:7f00:1]/", "http://127.0.0.1/"),
        ("http://[0:0:0:0:0:0:0:1]:81", "http://[::1]:81/"),
    ],
)
def test_each_url_has_one_spelling(text, normal):
    assert str(parse(text)) == normal


@pytest.mark.parametrize(
    "text",
    [
        "example.com", "file:///x", "ftp://example.com", "http://", "http:/example.com", "http://a.example@b.example",
        "http://a.example\\.b.example", "http://a.example:0", "http://a.example:65536", "http://a%2eb.example",
        "http://a.example/\r\nX: y", "http://[fe80::1%25eth0]", "http://1.2.3.256", "http://a..example",
        "http://\uff3b\uff1a\uff1a1\uff3d/", "http://a.example:8*",
        "http://a.example\uff0f.b.example", "http://a.example/" + "x" * 40_000,
    ],
    ids=lambda text: ascii(text[:30]),
)  # fmt: skip
def test_what_parsers_disagree_on_is_refused(text):
    with pytest.raises(ValueError):
        parse(text)


@pytest.mark.parametrize(
    "reference", ["g", "./g/", "/g", "//other/g", "?y", "#s", "", "..", "../../../g", "g?y/../x"]
)
def test_references_resolve_as_the_standard_says(reference):
    base = "http://a/b/c/d?q"
    assert str(parse(reference, parse(base))) == urljoin(base, reference).partition("#")[0]


@given(urls)
def test_the_normal_form_is_stable_and_read_alike_by_others(text):
    try:
        url = parse(text)
    except ValueError:
        return
    assert parse(str(url)) == url and str(url).isascii()
    assert not {".", ".."} & set(url.path.split("/"))
    other = urlsplit(str(url))
    assert (other.hostname, other.path, other.query) == (url.host, url.path, url.query)
    assert httpx.URL(str(url)).raw_path == url.target.encode()
    ledger = Policy(allow=["http.get:https://example.com/**"]).ledger()
    verdict = ledger.decide("http.get", "read", {}, (("http.get", str(url)),)).verdict
    assert (verdict == "allow") == (url.origin == "https://example.com")


@given(soup)
def test_a_redirect_target_is_normal_or_refused(reference):
    try:
        url = parse(reference, parse("https://example.com/a/b?c"))
    except ValueError:
        return
    assert parse(str(url)) == url
