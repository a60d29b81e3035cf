"""The web application: the API, the page, and one way to say what went wrong."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

import coderuntime
from coderuntime import CodeRuntimeError
from coderuntime.service import tickets, views
from coderuntime.service.downloads import attachment
from coderuntime.service.guard import Guard, Site
from coderuntime.service.refusals import BadField, Refusal, refusal_for
from coderuntime.service.routes import ROUTERS
from coderuntime.service.routes.common import Served, html, reply
from coderuntime.service.service import Service
from coderuntime.service.tokens import Tokens

MAX_BODY = 4 << 20
_FOLDER = Path(__file__).with_name("assets")
_ASSETS = {str(each.relative_to(_FOLDER)): each for each in _FOLDER.rglob("*.*")}
_TYPES = {".html": "text/html", ".css": "text/css", ".svg": "image/svg+xml", ".txt": "text/plain"}
_TYPES |= dict.fromkeys((".js", ".mjs"), "text/javascript")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_public = APIRouter(include_in_schema=False)


def make_app(service: Service, tokens: Tokens, site: Site, max_body: int = MAX_BODY) -> Guard:
    app = FastAPI(
        title="coderuntime",
        version=coderuntime.__version__,
        docs_url=None,  # Both load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for router in (*ROUTERS, _public):
        app.include_router(router)
    for kind in (Refusal, RequestValidationError, HTTPException, CodeRuntimeError):
        app.add_exception_handler(kind, _explain)
    return Guard(app, site, tokens, max_body)


@_public.get("/")
def page() -> Response:
    return asset("index.html")


@_public.get("/assets/{name}")
def asset(name: str) -> Response:
    if (path := _ASSETS.get(name)) is None:
        raise Refusal(404, "There is no such file.")
    return Response(
        path.read_bytes(), 200, {"Content-Security-Policy": _PAGE_POLICY}, _TYPES.get(path.suffix)
    )


@_public.get("/assets/vendor/{name}")
def library(name: str) -> Response:
    return asset(f"vendor/{name}")


@_public.get("/health")
def alive(service: Served) -> Response:
    """For a probe, which has no token and learns nothing else."""
    service.store.count("running")
    return reply({"status": "ok"})


@_public.get("/view/{ticket}")
def view(service: Served, ticket: str) -> Response:
    task_id, path = tickets.redeem(service.store, ticket)
    task = service.unlimited.task(task_id)
    return html(views.report(service, task) if path is None else views.preview(service, task, path))


@_public.get("/view/{ticket}/download")
def download(service: Served, ticket: str) -> Response:
    task_id, path = tickets.redeem(service.store, ticket)
    return attachment(views.files_of(service, service.unlimited.task(task_id)), path or "")


async def _explain(request: Request, error: Exception) -> Response:
    refusal: Refusal
    match error:
        case RequestValidationError():
            # Without the input, which may be large or secret.
            faults = [{name: each[name] for name in ("loc", "msg", "type")} for each in error.errors()[:20]]
            return reply({"detail": faults}, 422)
        case HTTPException(status_code=400):
            refusal = BadField("The body is not JSON in UTF-8, or is nested too deep.")
        case HTTPException(status_code=405) if methods := _methods(request):
            refusal = Refusal(405, f"This route takes {methods}.", {"Allow": methods})
        case HTTPException():
            refusal = Refusal(error.status_code, error.detail, dict(error.headers or {}))
        case _:
            refusal = refusal_for(error, has_token="caller" in request.scope)
    return reply({"detail": refusal.detail}, refusal.status, refusal.headers)


def _methods(request: Request) -> str:
    """Starlette's own `Allow` names those of the first route with this path only."""
    routes = [each for router in ROUTERS for each in router.routes if isinstance(each, APIRoute)]
    matching = (each for each in routes if each.path_regex.match(request.scope["path"]))
    return ", ".join(sorted(method for each in matching for method in each.methods or ()))
