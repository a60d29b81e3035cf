import pytest

from coderuntime import ConfigError, Policy
from coderuntime.capabilities.http.urls import parse
from coderuntime.core.policy import CountedCall
from coderuntime.core.policy.globs import compile_glob, escape


def verdict(policy, operation, resource):
    return policy.ledger().decide(operation, "read", {}, [(operation, resource)]).verdict


def allows(pattern, resource, operation="x.y"):
    return verdict(Policy(allow=[f"{operation}:{pattern}"]), operation, resource) == "allow"


def denies(pattern, resource, operation="x.y"):
    return verdict(Policy(allow=["*"], deny=[f"{operation}:{pattern}"]), operation, resource) == "deny"


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("**/.env", [".env", "a/.env", "a/.b/c/.env", "a\nb/.env"], ["a.env", ".env/x", ".env\n", "."]),
        ("src/**", ["src", "src/.a", "src/a/b", "src/a\n/b\n"], ["srcs", "a/src/b", "."]),
        ("src/", ["src", "src/a/b"], ["srcs"]),
        ("./src/*.py", ["src/a.py", "src/.py"], ["src/a/b.py", "src/a.pyc"]),
        ("a/**/b", ["a/b", "a/x/y/b", "a/b/b"], ["ab", "a/xb", "a/b/c"]),
        ("**.key", ["a.key", "a/b/c.key"], ["a.key/b"]),
        ("?.[ch]", ["a.c", "é.h"], ["ab.c", "a.d", "/.c"]),
        ("a[!x]b", ["ayb"], ["axb", "a/b"]),
        ("**/.*", [".a", "b/.c"], ["a", "."]),
        (".", ["."], ["a"]),
        ("**", [".", "a/b", "https://example.com/a"], []),
    ],
)
def test_globs_keep_to_segments_and_take_in_dotfiles_and_newlines(pattern, inside, outside):
    for matches in (allows, denies):
        assert [name for name in inside + outside if matches(pattern, name)] == inside


@pytest.mark.parametrize("pattern", ["*a" * 40 + "b", "**/a/" * 40 + "b", "**a" * 40 + "b", "**a*a*b/**/c"])
def test_a_glob_with_many_stars_does_not_backtrack(pattern):
    assert not compile_glob(pattern)("a" * 200_000)
    assert not compile_glob(pattern)("a/" * 100_000)


@pytest.mark.parametrize("name", ["a*", "[id]/x", "what?", "{a,b}", "**", "[!]"])
def test_an_escaped_name_matches_itself_alone(name):
    assert allows(escape(name), name)
    assert not any(allows(escape(name), other) for other in ("ab", "i/x", "whats", "a"))


def test_a_deny_with_brackets_also_covers_the_folder_of_that_name():
    assert denies("app/[id]/**", "app/[id]/page.tsx")


def test_a_deny_covers_a_name_however_its_accents_are_encoded():
    spellings = ("caf\u00e9", "cafe\u0301")
    assert all(denies(f"{pattern}/**", f"{name}/a") for pattern in spellings for name in spellings)


def test_dots_in_an_unresolved_name_neither_gain_an_allow_nor_dodge_a_deny():
    assert not allows("orders/**", "orders/../admin")
    assert all(denies("admin/*", name) for name in ("orders/../admin/a", "./admin/a", "admin//a", "admin/a/"))


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        (
            "https://*.example.com/**",
            ["https://a.example.com/", "https://a.b.example.com/x?y", "HTTPS://A.Example.COM.:443"],
            [
                "https://evil.test/.example.com/",
                "https://evil.test/a.example.com/x",
                "https://evil.test?.example.com/",
                "https://evil.test#.example.com/",
                "https://a.example.com@evil.test/",
                "https://a.example.com:x@evil.test/",
                "https://evil.test\\@a.example.com/",
                "https://a.example.com.evil.test/",
                "https://a.example.com:8443/",
                "https://example.com/",
                "http://a.example.com/",
            ],
        ),
        ("HTTPS://Example.com:443/a/../%62", ["https://example.com/b?q=1"], ["https://example.com/b/c"]),
        ("example.com", ["https://example.com/a/b", "http://example.com/"], ["https://example.com:81/"]),
        ("example.com/v1/**", ["https://example.com/v1/a"], ["https://example.com/v1/..%2Fadmin"]),
        ("https://example.com", ["https://example.com/a/b"], ["https://example.com.evil.test/"]),
        ("https://example.*", ["https://example.org/"], ["https://example.evil.test/"]),
        ("http://127.0.0.1:*/**", ["http://127.0.0.1:81/", "http://127.0.0.1/"], ["http://127.0.0.10/"]),
        ("http://[0:0::1]:81/**", ["http://[::1]:81/a"], ["http://[::2]:81/a", "http://1:81/"]),
        ("https://bücher.example/é", ["https://xn--bcher-kva.example/%C3%A9"], ["https://bucher.example/é"]),
        ("https://**", ["https://a.test:81/b/c"], ["http://a.test/"]),
        (
            "https://a.test/s?q=*",
            ["https://a.test/s?q=a/b"],
            ["https://a.test/s", "https://a.test/s?q=1&x=2"],
        ),
    ],
)
def test_each_part_of_a_url_is_matched_apart(pattern, inside, outside):
    assert [url for url in inside + outside if allows(pattern, url)] == inside


@pytest.mark.parametrize(
    ("pattern", "dodges"),
    [
        (
            "https://a.test/admin",
            "/admin?x=1 /admin#x /admin/ //admin /%61dmin /x/../admin /x/%2e%2e/admin "
            "/x%2F..%2Fadmin /admin;x",
        ),
        ("https://a.test/do?action=delete", "/do?action=delete /do?x=1&action=%64elete&y=2"),
        ("**/admin/**", "/admin /a/b/admin/c"),
        ("a.test", "/ :81/ ./x"),
    ],
)
def test_no_other_spelling_of_a_url_dodges_a_deny(pattern, dodges):
    assert [each for each in dodges.split() if not denies(pattern, "https://a.test" + each)] == []
    assert not denies(pattern, "https://b.test/other")


def test_an_address_is_denied_however_its_number_is_written():
    assert all(denies("127.0.0.1", f"http://{host}/") for host in ("2130706433", "0x7f.1", "127.1"))


def test_a_malformed_url_is_denied():
    assert denies("https://a.test/x", "https://b.test:port/")
    assert denies("https://a.test/admin", "https://a.test/ad\tmin")


@pytest.mark.parametrize("pattern", ["https://me@a.test/", "https://a.test:port/", "*.{pem,key}", "[z-a]"])
def test_a_pattern_that_would_silently_miss_is_refused(pattern):
    with pytest.raises(ConfigError):
        Policy(deny=[f"x.y:{pattern}"])


def test_a_command_is_matched_word_by_word():
    assert allows("git status", "git status -s", "shell.run")
    assert not allows("git status", "git stash", "shell.run")
    assert not allows("git status", "git -c x=y status", "shell.run")
    assert not allows("git", "./bin/git status", "shell.run")
    assert denies("rm *", "rm -rf a/b", "shell.run")
    assert denies("git push", "/usr/bin/git -C . push origin", "shell.run")
    assert not denies("git push", "git commit -m 'a push'", "shell.run")


def test_only_folders_on_the_way_to_allowed_files_can_be_opened():
    folders = ["./", "src/", "src/a/", "src/b/", "docs/", "src/a/deeper/"]
    assert [each for each in folders if allows("src/a/*.py", each, "fs.read")] == ["./", "src/", "src/a/"]
    assert [each for each in folders if denies("src/a/**", each, "fs.read")] == ["src/a/", "src/a/deeper/"]
    assert not allows("src/a/*.py", "src/", "fs.write")
    assert not denies("**/.*", "./", "fs.read")


@pytest.mark.parametrize(
    "spellings",
    [
        ["http://192.0.2.1/x", "http://[::ffff:192.0.2.1]/x", "http://[::FFFF:c000:201]:80/%78"],
        ["http://a.test/x%5B1%5D", "http://a.test/x%5b1]", "http://A.test./y/../x%5B1%5d"],
        ["http://a.test/100%", "http://a.test/100%25"],
        ["http://a.test/a\\b c", "http://a.test/a%5Cb%20c"],
        ["http://a.test/?f%5Bé%5D=1", "http://a.test?f%5b%C3%A9]=%31"],
    ],
)
def test_a_rule_on_any_spelling_of_a_url_matches_every_other_and_what_is_fetched(spellings):
    fetched = {str(parse(each)) for each in spellings}
    assert len(fetched) == 1
    for pattern in spellings:
        assert all(allows(pattern, url) and denies(pattern, url) for url in [*spellings, *fetched])


def test_brackets_in_a_url_pattern_are_a_class_unless_escaped():
    assert allows("https://a.test/v[12]", "https://a.test/v2")
    assert not allows("https://a.test/v%5B12%5D", "https://a.test/v2")
    assert all(allows("https://a.test/x[[]1]", f"https://a.test/{each}") for each in ("x[1]", "x%5B1%5D"))


def test_a_host_that_maps_to_a_delimiter_gains_no_allow():
    assert not allows("https://*.example.com/**", "https://evil.test\uff0f.example.com/")


def test_urls_of_other_schemes_are_matched_too():
    assert allows("s3://bucket/reports/**", "s3://bucket/reports/a b.csv")
    assert allows("postgres://db:5432/shop", "postgres://me@db:5432/shop")
    assert not allows("postgres://db/shop", "postgres://db:5432/shop")
    assert allows("file:///srv/**", "file:///srv/a") and not allows("file:///srv/**", "file:///srv/../etc")


def test_a_url_past_the_limit_is_refused_by_name():
    ledger = Policy(allow=["x.y:https://a.test"]).ledger()
    decision = ledger.decide("x.y", "read", {}, [("x.y", "https://a.test/" + "%41" * 20_000)])
    assert decision.verdict == "deny" and "32,768" in decision.reason


@pytest.mark.parametrize(
    ("operation", "piece", "limit"),
    [("x.y", "a/", 262_144), ("x.y", "\u0301\u0316", 8192), ("shell.run", "éa", 2_097_152)],
)
def test_a_resource_past_the_limit_is_refused_by_name_wherever_a_pattern_would_read_it(
    operation, piece, limit
):
    longest = piece * (limit // 2)
    policy = Policy(allow=["*"], deny=[f"{operation}:secret/**"])
    assert verdict(policy, operation, longest) == "allow"
    decision = policy.ledger().decide(operation, "read", {}, [(operation, longest + "a")])
    assert decision.verdict == "deny" and f"{limit:,} characters" in decision.reason
    assert allows("**", longest + "a", operation)


@pytest.mark.parametrize("decision", ["deny", "allow"])
def test_a_resource_past_the_limit_sets_off_a_deny_and_never_an_allow(decision):
    rule = {"decision": decision, "calls": "x.send", "after": ["x.get:secret/**"]}
    ledger = Policy(allow=["x.*" if decision == "deny" else "x.get"], rules=[rule]).ledger()
    name = ("public/" if decision == "deny" else "secret/") + "a" * 262_144
    ledger.apply(CountedCall("x.get", "read", {}, [("x.get", name)], went_ahead=True, status="ok"))
    assert ledger.decide("x.send", "read", {}, [("x.send", None)]).verdict == "deny"


def test_an_allow_reads_a_long_name_in_any_script():
    assert allows("notes/*", "notes/" + "é" * 100_000, "x.y")
