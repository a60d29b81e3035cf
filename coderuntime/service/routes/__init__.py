"""The routes under /api, by job. Each module has the bodies that only its own routes use."""

from coderuntime.service.routes import (
    about,
    activity,
    approvals,
    changes,
    files,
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
)
