"""A hook that asks a person once a session's refunds total over 100.

A rule sees one call at a time, so many small refunds would pass it. A hook sees the session's earlier calls.
"""

import tempfile
from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from coderuntime import ApprovalRequest, Ask, Call, Capability, Hook, Policy, Runtime

LIMIT = 100

shop = Capability("shop", "Orders and refunds.")
paid: list[tuple[str, Decimal]] = []


# The bound matters: a negative amount would make room under the limit.
@shop.action(resource="order")
def refund(order: str, amount: Annotated[Decimal, Meta(gt=0)]) -> str:
    """Pay money back."""
    paid.append((order, amount))
    return f"refunded {amount} on {order}"


def ask_over_limit(call: Call) -> Ask | None:
    if call.name != "shop.refund":
        return None
    # Count every refund that was not refused: one that is still running, or that failed, may have paid.
    earlier = [each for each in call.earlier if each.name == call.name]
    total = call.args["amount"] + sum(
        each.args["amount"] for each in earlier if each.status not in ("denied", "invalid")
    )
    return Ask(f"This session's refunds would total {total}.") if total > LIMIT else None


def decline(request: ApprovalRequest) -> bool:
    """Stands in for the person, and always says no."""
    print(f"Asked about {request.args['order']}: {request.reason}")
    return False


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as logs,
        Runtime(
            [shop],
            policy=Policy(allow=["shop.refund"]),
            hooks=[Hook(before=ask_over_limit)],
            approver=decline,
            audit=logs,
        ) as runtime,
        runtime.session() as session,
    ):
        for order, amount in [("A-1", 60), ("A-2", 40), ("A-3", 5)]:
            result = session.run(f"caps.shop.refund({order!r}, {amount})")
            print(result.value if result.ok else result.observation)
    print(f"Paid in all: {sum(amount for _, amount in paid)}")


if __name__ == "__main__":
    main()
