"""The routes that need a token, by job. Each module has the bodies that only its own routes use."""

from coderuntime.service.routes import (
    about,
    activity,
    approvals,
    changes,
    files,
    findings,
    metrics,
    pictures,
    sessions,
    tasks,
    uploads,
    values,
)

ROUTERS = (
    about.router,
    tasks.router,
    activity.router,
    approvals.router,
    files.router,
    uploads.router,
    pictures.router,
    values.router,
    sessions.router,
    changes.router,
    findings.router,
    metrics.router,
)
