"""The application factory, which assembles one worker's service."""

import time
from collections.abc import Callable

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pdscore.model_store import Store, Version
from pdscore.service.auth import Keys
from pdscore.service.ledger import Writer, locate
from pdscore.service.logging import configure_logging
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.middleware.auth import AuthMiddleware, require_authentication
from pdscore.service.middleware.errors import ErrorMiddleware, handle_error
from pdscore.service.middleware.fast_path import FastPathMiddleware
from pdscore.service.middleware.lifespan import BackgroundRunner, LifespanMiddleware
from pdscore.service.middleware.limits import LimitsMiddleware
from pdscore.service.middleware.request_log import RequestLogMiddleware
from pdscore.service.middleware.tracing import install_tracing
from pdscore.service.openapi import AppSpecs
from pdscore.service.routes import ROUTERS
from pdscore.service.routing import RouteTable
from pdscore.service.runtime import Runtime
from pdscore.service.settings import ServiceSettings


def create_app(
    settings: ServiceSettings | None = None,
    *,
    initial_version: Version | None = None,
    clock: Callable[[], float] = time.time,
) -> FastAPI:
    """Create the service as a FastAPI app, to which routes and middleware can be added.

    Args:
        settings: The service settings. Defaults to the `PDSCORE_*` environment variables.
        initial_version: The version to serve first. Defaults to loading it from the store.
        clock: Returns the timestamp of a decision, in seconds since the Unix epoch.

    Returns:
        The app, which any ASGI server can run.

    Raises:
        SettingsError: A setting or an API key is invalid, or the host is not a loopback
            address and neither API keys nor `behind_gateway` is set.
        StoreError: The version cannot be loaded from the store.
    """
    configure_logging()
    settings = settings or ServiceSettings()
    metrics = ServiceMetrics()
    keys = Keys(settings, metrics)
    require_authentication(settings, keys)
    store = Store(settings.store)
    initial_version = initial_version or store.load_servable(settings.version)
    writer = Writer(locate(settings.ledger, store.location), clock=clock, store=store)
    runtime = Runtime(store, initial_version, writer, metrics, pinned=settings.version is not None)
    background = BackgroundRunner(runtime, keys)

    app = FastAPI(
        title="pdscore",
        openapi_url=None,  # `routes.operations` serves the spec and /docs.
        redirect_slashes=False,
        exception_handlers={HTTPException: handle_error, RequestValidationError: handle_error},
        # FastAPI's own telemetry would export invalid requests' values.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # A lifespan passed to `FastAPI()` would disable user-defined startup handlers.
    for router in (*ROUTERS, APIRouter(lifespan=background.run_lifespan)):
        app.include_router(router)
    app.state.runtime = runtime
    app.state.specs = AppSpecs(app.routes, runtime, has_api_keys=keys.enabled)
    app.openapi = app.state.specs.get_spec  # type: ignore[method-assign]

    # Each middleware wraps the earlier ones, so a user-added middleware sees every request.
    app.add_middleware(FastPathMiddleware)
    app.add_middleware(LimitsMiddleware)
    app.add_middleware(AuthMiddleware, RouteTable(app.routes), keys, settings.behind_gateway)
    app.add_middleware(LifespanMiddleware, background)
    app.add_middleware(ErrorMiddleware)
    app.add_middleware(RequestLogMiddleware, metrics, settings.access_log)
    install_tracing(app)
    return app
