"""Write a capability: typed actions, a resource that rules match, and errors meant for the model.

Run this file, or load it with `coderuntime repl --capability examples/author.py --allow 'tickets.*'`.
"""

import tempfile
from dataclasses import dataclass
from typing import Literal

from coderuntime import Capability, CapabilityError, Context, Policy, Runtime

tickets = Capability("tickets", "The support queue.")


@dataclass
class Ticket:
    id: int
    team: str
    title: str
    status: Literal["open", "closed"] = "open"


QUEUE = {
    1: Ticket(1, "web", "The login page is slow"),
    2: Ticket(2, "web", "A typo on the pricing page"),
    3: Ticket(3, "billing", "A card was charged twice"),
}


def path_of(id: int) -> str:
    """Rules speak of teams and the caller gives an id, so look the team up before the policy decides."""
    if id not in QUEUE:
        raise CapabilityError(f"There is no ticket {id}. Find ids with caps.tickets.search.")
    return f"{QUEUE[id].team}/{id}"


@tickets.action(effect="read", resource=path_of)
def get(id: int) -> Ticket:
    """One ticket."""
    return QUEUE[id]


@tickets.action(effect="read")
def search(words: str, ctx: Context) -> list[Ticket]:
    """Tickets whose title holds the words."""
    found = [each for each in QUEUE.values() if words.lower() in each.title.lower()]
    return [each for each in found if ctx.check("tickets.get", path_of(each.id))]


@tickets.action(effect="write", resource=path_of, idempotent=True)
def close(id: int) -> Ticket:
    """Close a ticket."""
    QUEUE[id].status = "closed"
    return QUEUE[id]


def main() -> None:
    policy = Policy(allow=["tickets.*"], deny=["tickets.*:billing/*"])
    with tempfile.TemporaryDirectory() as logs, Runtime([tickets], policy=policy, audit=logs) as runtime:
        print(runtime.describe())
        for snippet in (
            "[ticket['id'] for ticket in caps.tickets.search('a')]",
            "caps.tickets.close(2)['status']",
            "caps.tickets.close(3)",
            "caps.tickets.get('first')",
        ):
            print(f"\n>>> {snippet}\n{runtime.run(snippet).observation}")


if __name__ == "__main__":
    main()
