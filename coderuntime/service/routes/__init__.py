"""The routes that need a token, by job. Each module has the bodies that only its own routes use."""

from coderuntime.service.routes import (
    about,
    activity,
    approvals,
    changes,
    files,
    findings,
    metrics,
    sessions,
    tasks,
    values,
)

ROUTERS = (
    about.router,
    tasks.router,
    activity.router,
    approvals.router,
    files.router,
    values.router,
    sessions.router,
    changes.router,
    findings.router,
    metrics.router,
)
