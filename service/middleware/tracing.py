"""Configures the OpenTelemetry exporter, and records a server span for each request."""

import os
import threading
from importlib.metadata import entry_points

from fastapi import FastAPI
from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdscore.service.context import (
    get_context,
)
from pdscore.service.log_writer import log_writer
from pdscore.service.logging import log
from pdscore.service.tracing import active_tracer, record_error, start_span

_FLUSH_TIMEOUT_SECONDS = 3.0


def install_tracing(app: FastAPI) -> None:
    app.add_middleware(_wrap_with_tracing)


def _wrap_with_tracing(app: ASGIApp) -> ASGIApp:
    """Wrap `app` in `TracingMiddleware` if tracing is configured at startup."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):  # No global provider is configured.
        env_provider = _create_provider()
        return TracingMiddleware(app, env_provider) if env_provider else app
    return TracingMiddleware(app, provider)


class TracingMiddleware:
    def __init__(self, app: ASGIApp, provider: trace.TracerProvider) -> None:
        self.app = app
        self._provider = provider
        self._tracer = provider.get_tracer("pdscore")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            # A worker process ends without running the exit handler that sends the last spans.
            if scope["type"] == "lifespan":
                _flush_spans(self._provider)
            return
        # An instrumented server or an outer middleware may have continued the trace already.
        has_active_span = trace.get_current_span().is_recording()
        parent = None if has_active_span else propagate.extract(Headers(scope=scope))
        with start_span(self._tracer, scope["method"], trace.SpanKind.SERVER, parent) as span:

            async def send_and_record_status(message: Message) -> None:
                if status := message.get("status"):
                    span.set_attribute("http.response.status_code", status)
                    if status >= 500:
                        record_error(span, str(status))
                await send(message)

            token = active_tracer.set(self._tracer)
            try:
                await self.app(scope, receive, send_and_record_status)
            finally:
                active_tracer.reset(token)
                _annotate_span(span, scope)


def _flush_spans(provider: trace.TracerProvider) -> None:
    """Export pending spans for at most `_FLUSH_TIMEOUT_SECONDS`.

    The SDK's `force_flush` ignores its own timeout, so it runs in a daemon thread.
    """
    thread = threading.Thread(target=getattr(provider, "force_flush", None), daemon=True)
    thread.start()
    thread.join(_FLUSH_TIMEOUT_SECONDS)
    if thread.is_alive():
        log("warning", "spans_dropped", timeout_seconds=_FLUSH_TIMEOUT_SECONDS)
        log_writer.flush()


def _annotate_span(span: trace.Span, scope: Scope) -> None:
    context = get_context(scope)
    route, caller = context.rules.path, context.caller
    attributes = {
        "http.request.method": scope["method"],
        "http.route": route,
        "url.scheme": scope.get("scheme", "http"),
        "pdscore.caller": caller and caller.name,
        "pdscore.request_id": context.request_id,
        "pdscore.decision_id": context.decision_id,
    }
    span.update_name(f"{scope['method']} {route}")
    span.set_attributes({name: value for name, value in attributes.items() if value})


def _create_provider() -> trace.TracerProvider | None:
    """Create a provider if `OTEL_*` selects an exporter. The SDK reads the other variables."""
    names = _get_exporter_names()
    if not names:
        return None
    installed = entry_points(group="opentelemetry_traces_exporter")
    if missing := [name for name in names if name not in installed.names]:
        message = (
            f"No spans are sent, since the exporter {missing[0]} is not installed. "
            "The extra pdscore[otel] has the one for OTLP over http/protobuf."
        )
        log("warning", "tracing_unavailable", message=message)
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "pdscore"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    return provider


def _get_exporter_names() -> list[str]:
    """Return the entry point names of the exporters that the environment selects."""
    if os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    protocol = "otlp_proto_grpc" if _get_otlp_setting("PROTOCOL") == "grpc" else "otlp_proto_http"
    setting = os.getenv("OTEL_TRACES_EXPORTER") or (
        "otlp" if _get_otlp_setting("ENDPOINT") else "none"
    )
    names = [name.strip().lower() for name in setting.split(",")]
    return [protocol if name == "otlp" else name for name in names if name != "none"]


def _get_otlp_setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")
