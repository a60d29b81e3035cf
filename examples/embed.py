"""Embed the runtime as an agent's executor, with one runtime for many customers.

The snippet is fixed text that stands in for a model's reply to `session.describe()`.

    python examples/embed.py
"""

import tempfile

from coderuntime import Approval, Capability, Context, Policy, Runtime

ORDERS = {"c42": {"o1": 30, "o2": 250}, "c43": {"o3": 80}}
shop = Capability("shop", "The customer's orders.")


@shop.action(effect="read")
def orders(ctx: Context) -> dict[str, int]:
    """Each order's id with its amount."""
    return ORDERS[ctx.context["customer"]]


@shop.action(resource="order")
def refund(order: str, amount: int) -> str:
    """Pay an order back."""
    return f"refunded {amount} for {order}"


def approver(request):
    print(f"asked about line {request.line}: {request.name} {request.args}")
    return Approval(False, by="duty-manager", reason="Large refunds wait for the morning.")


policy = Policy(
    allow=["shop.*"],
    rules=[
        {"id": "large", "decision": "ask", "calls": ["shop.refund"], "args": {"amount": {"minimum": 100}}}
    ],
)
SNIPPET = """\
for order, amount in caps.shop.orders().items():
    try:
        print(caps.shop.refund(order, amount))
    except PermissionDenied as error:
        print(error)
"""

with (
    tempfile.TemporaryDirectory() as logs,
    Runtime([shop], policy=policy, audit=logs, approver=approver) as runtime,
):
    print(runtime.describe(), end="\n\n")
    for customer in ORDERS:
        with runtime.session(labels={"customer": customer}, context={"customer": customer}) as session:
            result = session.run(SNIPPET)
            print(f"{customer}: {[call.status for call in result.calls]}\n{result.observation}\n")
