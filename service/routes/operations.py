"""The routes that describe the service: its model, health, metrics and spec."""

from functools import lru_cache
from importlib.resources import files
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse
from typing_extensions import TypedDict

from pdscore.service.description import ModelDescription, describe_version
from pdscore.service.errors import build_unavailable_error, describe_error_responses
from pdscore.service.routing import CurrentRuntime, RawResponse, encode, rules
from pdscore.service.runtime import ActiveModels

router = APIRouter(tags=["service"])

_Dialect = Literal["3.1.0", "3.0.3"]
_SWAGGER_UI = files("fastapi_offline") / "static"


class Health(TypedDict):
    status: str


@router.get(
    "/v1/model",
    operation_id="getModel",
    summary="Describe the model",
    response_model=ModelDescription,
    openapi_extra=rules(scope="any"),
)
def get_model(runtime: CurrentRuntime) -> Response:
    return RawResponse(_encode_description(runtime.models))


@lru_cache(maxsize=1)
def _encode_description(models: ActiveModels) -> bytes:
    champion, canary = models.champion, models.canary.version if models.canary else None
    description = describe_version(
        champion.version, champion.inputs.optional, canary, models.canary_fraction
    )
    return description.model_dump_json().encode()


@router.get(
    "/healthz",
    operation_id="getHealth",
    summary="Check that the service can score",
    openapi_extra=rules(public=True),
)
async def get_health() -> Health:
    """A worker takes no request until it has a model. The ledger is not checked."""
    return {"status": "ok"}


@router.get(
    "/readyz",
    operation_id="getReadiness",
    summary="Check that the service can decide",
    responses=describe_error_responses(503),
    openapi_extra=rules(public=True),
)
async def get_readiness(runtime: CurrentRuntime) -> Health:
    """Checks that a model is loaded and that a write to the ledger succeeds."""
    if not await runtime.writer.is_writable():
        raise build_unavailable_error("The ledger cannot be written.")
    return {"status": "ok"}


@router.get(
    "/metrics",
    operation_id="getMetrics",
    summary="Get Prometheus metrics",
    response_class=PlainTextResponse,
    openapi_extra=rules(scope="metrics"),
)
async def get_metrics(runtime: CurrentRuntime) -> Response:
    return Response(await runtime.metrics.render(), media_type="text/plain; version=0.0.4")


@router.get(
    "/openapi.json",
    operation_id="getSpec",
    summary="Get this spec, typed to the model's fields",
    response_model=dict[str, Any],
    openapi_extra=rules(scope="any"),
)
async def get_spec(request: Request, openapi: _Dialect = "3.1.0") -> Response:
    return RawResponse(encode(await request.app.state.specs.get_spec_async(openapi, typed=True)))


@router.get(
    "/openapi-generic.json",
    operation_id="getGenericSpec",
    summary="Get this spec without the model's fields",
    response_model=dict[str, Any],
    openapi_extra=rules(public=True),
)
async def get_generic_spec(request: Request, openapi: _Dialect = "3.1.0") -> Response:
    return RawResponse(encode(await request.app.state.specs.get_spec_async(openapi, typed=False)))


@router.get("/", include_in_schema=False, openapi_extra=rules(public=True))
async def get_home() -> Response:
    return RedirectResponse("docs")  # Relative, since a proxy may add a prefix.


@router.get("/docs", include_in_schema=False, openapi_extra=rules(public=True))
async def get_docs() -> Response:
    return HTMLResponse((files("pdscore.service") / "templates" / "docs.html").read_bytes())


@router.get("/docs/assets/{name}", include_in_schema=False, openapi_extra=rules(public=True))
async def get_docs_asset(name: Literal["swagger-ui.css", "swagger-ui-bundle.js"]) -> Response:
    return FileResponse(str(_SWAGGER_UI / name))
