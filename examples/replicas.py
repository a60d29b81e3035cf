"""A support desk on any number of replicas. A refund pauses on one, and is approved and paid on another.

    export AUDIT=postgresql://app:PASSWORD@localhost/desk    # Or a folder that the replicas share.
    export USERS="ada=$(openssl rand -hex 24)" MANAGERS="grace=$(openssl rand -hex 24)"
    REPLICA=one uvicorn --app-dir examples replicas:app --port 8001 &
    REPLICA=two uvicorn --app-dir examples replicas:app --port 8002 &

A replica keeps nothing of its own, so a load balancer may send any request to any of them. Here a request
brings its snippet. In your application a model writes it.
"""

import hmac
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from msgspec import Meta

from coderuntime import Approval, AuditError, Capability, Context, Policy, Result, Runtime, SessionError

REPLICA = os.environ.get("REPLICA", "one")

shop = Capability("shop", "The customer's orders.")


@shop.action(effect="read")
def orders() -> list[dict[str, Any]]:
    """List the orders. These are made up."""
    return [{"id": "A-1", "cents": 4200, "state": "broken"}, {"id": "A-2", "cents": 900, "state": "fine"}]


@shop.action(resource="order")
def refund(ctx: Context, order: str, cents: Annotated[int, Meta(gt=0)]) -> str:
    """Pay money back."""
    # A file stands in for the payment provider, to which you would give `call_id` as the idempotency key.
    with open("refunds.txt", "a") as provider:
        provider.write(f"{order!r} {cents} to {ctx.labels['user']} by {REPLICA}, key {ctx.call_id}\n")
    return f"refunded {cents} cents on {order}"


runtime = Runtime(
    [shop],
    policy=Policy(allow=["shop.orders"], ask=["shop.refund"]),
    approver="pause",
    audit=os.environ.get("AUDIT", "logs"),
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


def one_of(variable: str) -> Callable[..., str]:
    """Stands in for your sign-in. It gives the name that has the request's token, from NAME=TOKEN,..."""
    people = [entry.strip().split("=", 1) for entry in os.environ[variable].split(",")]

    def name(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        for name, token in people:
            if hmac.compare_digest(given.credentials.encode(), token.encode()):
                return name
        raise HTTPException(403, f"This takes the token of one of the {variable.lower()}.")

    return name


app = FastAPI(lifespan=lifespan)
User = Annotated[str, Depends(one_of("USERS"))]
Manager = Annotated[str, Depends(one_of("MANAGERS"))]


@app.post("/chats/{chat}")
async def take_turn(user: User, chat: str, code: Annotated[str, Body(embed=True)]) -> dict[str, Any]:
    # The key holds the user's name, so nobody reaches another's conversation.
    key = f"{user}/{chat}"
    async with runtime.conversation(key, labels={"user": user, "key": key}) as session:
        # A run may be open because it waits for a manager, or because its replica died. It goes first.
        if session.open_run and (await session.aproceed()).status == "paused":
            raise HTTPException(409, "A refund waits for a manager. Ask again when it has an answer.")
        return reply(await session.arun(code))


@app.get("/approvals")
async def list_approvals(manager: Manager) -> list[dict[str, Any]]:
    waiting = await runtime.apending()
    return [{**each.args, "id": each.id, "user": each.labels["user"], "call": each.name} for each in waiting]


@app.post("/approvals/{id}")
async def answer(manager: Manager, id: str, approved: Annotated[bool, Body(embed=True)]) -> dict[str, Any]:
    request = next((each for each in await runtime.apending() if each.id == id), None)
    if request is None:
        raise HTTPException(404, "No such request waits. It may have an answer already.")
    await runtime.adecide(request.session_id, id, Approval(approved, by=manager))
    async with runtime.conversation(request.labels["key"]) as session:
        return reply(await session.aproceed())


def reply(result: Result) -> dict[str, Any]:
    return {"replica": REPLICA, "status": result.status, "observation": result.observation}


@app.exception_handler(SessionError)
async def conflict(request: Request, error: SessionError) -> JSONResponse:
    """Two managers answered at once, say. Only one answer counts."""
    return JSONResponse({"detail": str(error)}, 409)


@app.exception_handler(AuditError)
async def unavailable(request: Request, error: AuditError) -> JSONResponse:
    return JSONResponse({"detail": "The logs can't be reached, so nothing runs. Try again."}, 503)
