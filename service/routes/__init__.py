"""The routers, from which the spec, the metrics and the authorization checks are derived."""

from pdscore.service.routes import (
    decisions,
    monitoring,
    operations,
    outcomes,
    scores,
    stored_decisions,
)

ROUTERS = (
    scores.router,
    decisions.router,
    stored_decisions.router,
    outcomes.router,
    monitoring.router,
    operations.router,
)
