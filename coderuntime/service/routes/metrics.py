"""The route for Prometheus. The guard has checked that the token is the scraper's."""

import asyncio

from fastapi import APIRouter, Request, Response

from coderuntime.service.refusals import Refusal
from coderuntime.service.routes.common import Served
from coderuntime.service.tokens import SCRAPER_VARIABLE

router = APIRouter(include_in_schema=False)
_PATIENCE_SECONDS = 3  # Prometheus gives up after 10.


@router.get("/metrics")
async def metrics(service: Served, request: Request) -> Response:
    """It takes none of the threads that requests share, which may all be waiting for the store."""
    if service.metrics is None:
        raise Refusal(404, f"This server keeps no metrics. Start it with {SCRAPER_VARIABLE}.")
    reading = service.metrics.read_store()
    await asyncio.wait([asyncio.wrap_future(reading)], timeout=_PATIENCE_SECONDS)
    body, content_type = service.metrics.render(reading, request.headers.get("accept", ""))
    return Response(body, headers={"Content-Type": content_type})
