import asyncio

import pytest
from adapters.contract import ANYTHING, Contract, calls, last_events, run_documented, shop
from drawn import encoded, png, showing

from coderuntime import Policy

pytest.importorskip("fastmcp", reason="needs the extra fastmcp")

from fastmcp import Client, Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.experimental.transforms.code_mode import CodeMode
from fastmcp.utilities.types import Image

from coderuntime.adapters.fastmcp import SandboxProvider

pytestmark = pytest.mark.usefixtures("offline")


def server(provider, functions, mask=False, **options):
    transforms = [CodeMode(sandbox_provider=provider, **options)]
    return FastMCP("shop", tools=functions, transforms=transforms, mask_error_details=mask)


def execute(mcp, *snippets, pause=0):
    """A scripted client stands where the model would."""

    async def main():
        async with Client(mcp) as client:
            results = [await client.call_tool("execute", {"code": s}, raise_on_error=False) for s in snippets]
            await asyncio.sleep(pause)
        return ["".join(getattr(block, "text", "") for block in each.content) for each in results]

    return asyncio.run(main())


class TestContract(Contract):
    awkward_results = Contract.awkward_results | {  # A server's tools give JSON.
        "raw": "'raw'",
        "when": "{'day': '2030-01-02', 'stay': 'P2D'}",
        "bill": "{'total': '4.50', 'due': '2030-01-02'}",
        "stuck": "Could not serialize",
    }

    def picture(self, data):
        return Image(data=data, format="png")

    def call(self, name, **args):
        return f"await call_tool({name!r}, {args!r})"

    def adapter(self, functions, **options):
        self.tools = functions
        return SandboxProvider(**options)

    def converse(self, provider, snippets):
        return execute(server(provider, self.tools), *snippets)

    def test_steps_share_state_and_every_call_is_logged(self):
        """Each `execute` stands alone in fastmcp, so the steps are in one."""
        functions, done = shop()
        code = "tea = await call_tool('price', {'item': 'tea', 'count': 3})\n"
        code += "return (await call_tool('refund', {'amount': tea['result']}))['result']"
        with self.make(functions) as provider:
            assert self.converse(provider, [code]) == ["refunded 12"]
            assert last_events(self.logs) == ["session.end"]
        assert done == [12]
        assert calls(self.logs) == [
            ("tools.price", {"item": "tea", "count": 3}, "ok"),
            ("tools.refund", {"amount": 12}, "ok"),
        ]


@pytest.fixture
def provider(tmp_path):
    with SandboxProvider(policy=ANYTHING, audit=tmp_path / "logs") as made:
        yield made


def test_gathered_calls_overlap_and_keep_the_requests_context(provider):
    waiting = []

    async def meet(ctx: Context) -> str:
        waiting.append(1)
        async with asyncio.timeout(20):
            while len(waiting) < 3:
                await asyncio.sleep(0.005)
        return ctx.fastmcp.name

    code = "import asyncio\nreturn await asyncio.gather(*(call_tool('meet', {}) for _ in range(3)))"
    assert execute(server(provider, [meet]), code)[0].count("shop") == 3


def test_a_tool_is_ruled_by_its_python_name_however_it_is_called(tmp_path):
    (_, refund), done = shop()
    with SandboxProvider(
        policy=Policy(allow=["tools.*"], deny=["tools.pay_back"]), audit=tmp_path
    ) as provider:
        mcp = server(provider, [])
        mcp.tool(refund, name="pay-back")
        seen = execute(
            mcp,
            "await call_tool('pay-back', {'amount': 1})",
            "caps.tools.pay_back(1)",
            "caps.tools.call_tool('pay-back', {'amount': 1})",
            "await call_tool('execute', {'code': '1'})",
        )
    assert [each.count("PermissionDenied") for each in seen] == [1, 1, 0, 0]
    assert all("InvalidCall" in each for each in seen[2:])
    assert done == []


def test_code_modes_own_limits_and_masking_still_apply(provider):
    functions, done = shop()
    mcp = server(provider, functions, mask=True, max_tool_calls=2, wall_clock_timeout_secs=1)
    seen = execute(
        mcp,
        "for n in range(5):\n    await call_tool('refund', {'amount': n})",
        "await call_tool('price', {'item': 's3' + 'cret'})",
        "import time\ntime.sleep(1.5)\nawait call_tool('refund', {'amount': 9})",
        pause=0.8,
    )
    masked = seen[1].partition("These calls may have")[0]  # That list repeats the snippet's own arguments.
    assert "limit exceeded" in seen[0] and "s3cret" not in masked and "wall-clock" in seen[2]
    assert done == [0, 1]


def test_a_mounted_server_uses_its_own_tools(provider):
    outer = FastMCP("outer")
    outer.mount(server(provider, shop()[0]))
    assert execute(outer, "return (await call_tool('price', {'item': 'jam'}))['result']") == ["7"]


def test_run_takes_inputs_and_other_functions(provider):
    async def double(n):
        return 2 * n

    def run(code):
        return asyncio.run(provider.run(code, inputs={"n": 4}, external_functions={"double": double}))

    assert run("return await double(n)") == 8
    assert run("print(n)") == "4"
    assert run("return range(n)") == [0, 1, 2, 3]
    assert run("m = n") == "Assigned m: int"
    with pytest.raises(ToolError, match=r"answer\['it'\]: a value of type object can't cross"):
        run("return {'it': object()}")
    assert run("return None") is None


def test_the_documented_block_runs():
    scope = run_documented("fastmcp")
    code = "return 3 * (await call_tool('price', {'item': 'tea'}))['result']"
    assert execute(scope["mcp"], code) == ["12"]
    scope["provider"].close()


def test_pictures_reach_the_client_as_images(provider):
    async def main():
        async with Client(server(provider, [])) as client:
            return await client.call_tool("execute", {"code": f"{showing(1)}\nreturn 7"})

    text, image = asyncio.run(main()).content
    assert (text.text, image.mime_type, image.data) == ("[Showed 1 image.]\n7", "image/png", encoded(1))


def test_a_tools_image_is_shown_and_its_base64_is_not(provider):
    def snap():
        return ["A photo:", Image(data=png(1), format="png")]

    async def main():
        async with Client(server(provider, [snap])) as client:
            return await client.call_tool("execute", {"code": "return await call_tool('snap', {})"})

    text, image = asyncio.run(main()).content
    assert (text.text, image.data) == ("[Showed 1 image.]\n'A photo:\\n<image/png, 67 bytes>'", encoded(1))


def test_a_call_without_await_fails_with_advice_and_names_what_did_happen(provider):
    functions, done = shop()
    returned, dropped, indexed, gathered = execute(
        server(provider, functions),
        "return call_tool('refund', {'amount': 1})",
        "await call_tool('refund', {'amount': 2})\ncall_tool('refund', {'amount': 3})\nreturn 'all done'",
        "return call_tool('price', {'item': 'tea'})['result']",
        "import asyncio\nlater = [call_tool('refund', {'amount': 4})]\nreturn await asyncio.gather(*later)",
    )
    assert all("Write `await call_tool(...)`" in each for each in (returned, dropped, indexed))
    assert "all done" not in dropped and "tools.refund, 1 call: amount=2" in dropped
    assert "refunded 4" in gathered and done == [2, 4]
