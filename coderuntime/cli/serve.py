"""`coderuntime serve`: tasks over HTTP, and a page to watch and approve them."""

import contextlib
import os
import signal
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coderuntime.cli.model_options import ModelFlags, has_model, make_agent, model_flags
from coderuntime.cli.options import Settings, make_app, runtime_flags
from coderuntime.cli.outcome import with_review
from coderuntime.cli.terminal import say
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.service.tokens import STRONG_LENGTH, VARIABLES, Tokens, load_tokens

if TYPE_CHECKING:
    from coderuntime.api.forms import RuntimeForms
    from coderuntime.service.guard import Site
    from coderuntime.service.protocols import AgentLike

app = make_app()


def _option(flag: str, placeholder: str | None, summary: str, **bounds: Any) -> Any:
    return typer.Option(flag, metavar=placeholder, help=summary, rich_help_panel="Server", **bounds)


@app.command()
@runtime_flags
@model_flags
def serve(
    settings: Settings,
    model: ModelFlags,
    port: Annotated[int, _option("--port", "N", "0 takes any free port.", min=0, max=65535)] = 8000,
    host: Annotated[str, _option("--host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    names: Annotated[list[str] | None, _option("--allow-host", "NAME", "Answer to this name too.")] = None,
    public_url: Annotated[
        str | None, _option("--public-url", "URL", "The page's address, to answer at and link to.")
    ] = None,
    allow_labels: Annotated[
        list[str] | None, _option("--allow-label", "NAME", "Let requests set this label, which rules use.")
    ] = None,
    approvers: Annotated[Path | None, _option("--approvers", "FILE", "One NAME=TOKEN a line.")] = None,
    generate: Annotated[
        list[str] | None, _option("--approver", "NAME", "Generate a token for this approver, and print it.")
    ] = None,
    review: Annotated[
        bool, _option("--review", None, "Stage writes until an approver applies them.")
    ] = False,
    workers: Annotated[int, _option("--workers", "N", "Tasks that run at once.", min=1, max=4096)] = 8,
    spare_workers: Annotated[
        int | None, _option("--spare-workers", "N", "Kept for clients with none. Default: a quarter.", min=0)
    ] = None,
    max_queue: Annotated[
        int, _option("--max-queue", "N", "Tasks that may wait, for each client.", min=1)
    ] = 1000,
    max_body_mb: Annotated[int, _option("--max-body-mb", "N", "The largest request.", min=1)] = 4,
    max_upload_mb: Annotated[int, _option("--max-upload-mb", "N", "The largest uploaded file.", min=1)] = 100,
    max_task_uploads_mb: Annotated[
        int, _option("--max-task-uploads-mb", "N", "The uploads of one task, together.", min=1)
    ] = 500,
    max_unused_uploads_mb: Annotated[
        int, _option("--max-unused-uploads-mb", "N", "A client's uploads that no task has written.", min=1)
    ] = 1000,
    upload_folder: Annotated[
        str | None, _option("--upload-folder", "PATH", "In the root. Default: uploads/{client}/{task}.")
    ] = None,
    idle_sessions: Annotated[
        int, _option("--idle-sessions", "N", "Idle sessions that keep their worker.", min=0)
    ] = 200,
    grace: Annotated[
        float, _option("--grace", "N", "Seconds for tasks to end at shutdown.", min=0, max=86400)
    ] = 5,
    ray: Annotated[str | None, _option("--ray", "ADDRESS", "Run tasks on this Ray cluster.")] = None,
    ray_actors: Annotated[
        int | None, _option("--ray-actors", "N", "Runtimes on the cluster. Default: one per CPU.", min=1)
    ] = None,
) -> None:
    """Serve tasks over HTTP, with a page to watch and approve them.

    The client's token is CODERUNTIME_TOKEN, or is generated and printed once. CODERUNTIME_CLIENTS names
    several clients, as NAME=TOKEN,NAME=TOKEN. Approvers have tokens of their own.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise ConfigError("serve needs FastAPI and uvicorn. Install coderuntime with its extra `serve`.")
    if ray is not None and not find_spec("ray"):
        raise ConfigError("--ray needs Ray. Install coderuntime with its extra `ray`.")
    if ray is None and ray_actors:
        raise ConfigError("--ray-actors needs a cluster. Give --ray ADDRESS too.")
    from coderuntime.service.app import make_app as make_web_app
    from coderuntime.service.guard import is_loopback
    from coderuntime.service.server import WebServer, listen, url_of
    from coderuntime.service.service import Service, ServiceOptions
    from coderuntime.service.uploads import DEFAULT_FOLDER, UploadLimits
    from coderuntime.service.webhook import SECRET_VARIABLE, URL_VARIABLE, load_webhook

    settings = with_review(settings, review)
    tokens, generated = load_tokens(os.environ, approvers, generate or ())
    if tokens.has_scraper and not find_spec("prometheus_client"):
        raise ConfigError("Metrics need prometheus_client. Install coderuntime with its extra `serve`.")
    # So that no program which a capability starts inherits them.
    taken = {name: os.environ.pop(name, "") for name in (*VARIABLES, URL_VARIABLE, SECRET_VARIABLE)}
    site = _site(host, names or [], public_url, tokens)
    options = ServiceOptions(
        tokens=tokens,
        workers=workers,
        spare_workers=spare_workers,
        max_queue=max_queue,
        idle_sessions=idle_sessions,
        labels=settings.labels,
        allow_labels=allow_labels or (),
        key=read_key(settings.audit_key_file),
        secret=settings.store().secret,
        root=settings.root,
        upload_folder=upload_folder or DEFAULT_FOLDER,
        upload_limits=UploadLimits(
            max_upload_mb << 20, max_task_uploads_mb << 20, max_unused_uploads_mb << 20
        ),
    )
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        own_url = url_of(listener) if is_loopback(host) and not names else None
        options = replace(options, webhook=load_webhook(taken, public_url or own_url))
        runtime, agent = _start(stack, settings, model, approvers, ray, ray_actors)
        service = Service(runtime, agent, options)
        # uvicorn raises the signal again once it has stopped serving, and tasks need their grace after that.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            server = WebServer(make_web_app(service, tokens, site, max_body_mb << 20), service.feeds)
            _announce(url_of(listener), runtime.audit, tokens, generated)
            server.run([listener])
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)
        if left := service.close(grace):
            say(f"Still running: {left}. They go on from their logs, on the next server to take them.")
            os._exit(0)  # Closing the runtime would cancel them for good.


def _start(
    stack: contextlib.ExitStack,
    settings: Settings,
    model: ModelFlags,
    approvers: Path | None,
    ray: str | None,
    ray_actors: int | None,
) -> tuple["RuntimeForms[Any]", "AgentLike | None"]:
    hide = [approvers] if approvers else []
    if settings.root is not None and settings.root.resolve().parts[:2] in (("/",), ("/", "proc")):
        hide.append(Path("/proc"))  # It shows the environment that this process started with.
    if ray is not None:
        from coderuntime.cluster import RayPool
        from coderuntime.cluster.serving import RemoteAgent, checking_audit

        audit = settings.audit.absolute() if isinstance(settings.audit, Path) else settings.audit
        hide = [path.absolute() for path in hide]
        make = checking_audit(audit, partial(settings.make_runtime, approver="pause", hide=hide, audit=audit))
        agents = partial(make_agent, settings=settings, model=model) if has_model(settings, model) else None
        pool = stack.enter_context(RayPool(make, ray, actors=ray_actors, _make_agent=agents))
        return pool, RemoteAgent() if agents else None
    runtime = stack.enter_context(settings.make_runtime(approver="pause", hide=hide))
    return runtime, make_agent(runtime, settings, model) if has_model(settings, model) else None


def _site(host: str, names: list[str], public_url: str | None, tokens: Tokens) -> "Site":
    from coderuntime.service.guard import Site, host_name, is_loopback
    from coderuntime.service.webhook import page_address

    if wrong := [name for name in names if host_name(name) != name.lower()]:
        raise ConfigError(f"--allow-host takes a bare name such as tasks.example.com, not {wrong[0]!r}.")
    if public_url and not is_loopback((page := page_address(public_url)).host):
        names = [*names, page.raw_host.decode(), page.netloc.decode()]  # An Origin has the port too.
    if tokens.weak:
        problem = f"The token of {tokens.weak[0]} has under {STRONG_LENGTH} characters, so it can be guessed."
        if names or not is_loopback(host):
            raise ConfigError(f"{problem} Make one with: openssl rand -hex 24")
        say(f"coderuntime: {problem}")
    if not is_loopback(host):
        say("coderuntime: tokens cross the network in the clear. Put a proxy with TLS in front.")
    return Site(host, tuple(name.lower() for name in names))


def _announce(url: str, audit: Path | str, tokens: Tokens, generated: dict[str, str]) -> None:
    for holder, token in generated.items():
        say(f"{holder} token: {token}")
    if generated and not isinstance(audit, Path):
        say("A generated token works only here. Give all servers the same, in their environment.")
    if not tokens.approvers:
        say("No approver is set, so only `coderuntime approve` can answer requests. See --approver.")
    say(f"Logs and tasks are in {audit}")
    say(f"Serving on {url}")
