"""What a handler can leave with its call and its session."""

import pytest

from coderuntime import Capability, CapabilityError, Context, Policy, Runtime

opened = []


class Line:
    def __init__(self):
        self.closed = False
        opened.append(self)

    def close(self):
        self.closed = True
        raise OSError("it was closed already")


shop = Capability("shop")


@shop.action(effect="read")
def line(ctx: Context) -> int:
    return opened.index(ctx.keep(Line))


@shop.action(effect="read", resource="item")
def find(ctx: Context, item: str, remark: str) -> None:
    ctx.conceal("hunter2-token")
    ctx.remark(remark.replace("TOKEN", "hunter2-token"))


@shop.action
def order() -> None:
    raise CapabilityError("There are none left.", code="no_stock")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([shop], policy=Policy(allow=["shop.*"]), audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


def test_what_is_kept_is_one_sessions_and_closes_with_it(runtime):
    with runtime.session() as first, runtime.session() as second:
        assert first.run("caps.shop.line.map([()] * 5)").value == [len(opened) - 1] * 5
        mine, theirs = (opened[each.call("shop.line", {}).value] for each in (first, second))
        first.close()
        assert mine.closed and not theirs.closed
    with runtime.resume(first.id) as again:
        assert opened[again.run("caps.shop.line()").value] not in (mine, theirs)
    assert all(each.closed for each in opened)


def test_a_remark_is_short_and_has_no_secret(runtime):
    with runtime.session() as session:
        (call,) = session.run("caps.shop.find('a', 'saw TOKEN' + '!' * 500)").calls
    assert call.remark == "saw [redacted]".ljust(120, "!") and "hunter2" not in session.log.read_text()


def test_an_error_keeps_its_code(runtime):
    code = "try: caps.shop.order()\nexcept CapabilityError as error: code = error.code\ncode"
    assert runtime.run(code).value == "no_stock"
