"""A worker's loaded versions, champion and canary routing, and store polling."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from hashlib import blake2b
from itertools import islice, repeat
from time import perf_counter
from typing import Any, TypeVar

import msgspec
import numpy as np

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import StoreError
from pdscore.scoring.model import Model
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.rows import ResultRecord
from pdscore.service.codecs.applications import Application, ApplicationDecoder
from pdscore.service.codecs.bulk import TableDecoder
from pdscore.service.errors import build_field_error, build_invalid_request_error
from pdscore.service.ledger import Writer
from pdscore.service.limits import MAX_BATCH_CURVE_MONTHS
from pdscore.service.logging import describe_exception, log
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.scheduling import Pacer, call_after_turns
from pdscore.service.schemas import (
    DecisionRequest,
    Inputs,
    ScoreRequest,
    TableRequest,
    build_typed_schemas,
)

RETRY_SECONDS = 2.0
_VALUES_PER_CHUNK = 8_000
_MAX_CHUNK_ROWS = 350
_MAX_CURVE_CHUNK_ROWS = 64
_BATCHING_ITERATIONS = 2
"""A request is read in one event loop iteration, and reaches its route in the next."""


class LoadedModel:
    """One version, with the decoders for its requests."""

    def __init__(
        self, version: Version, deployed: Sequence[Model], canary: Version | None = None
    ) -> None:
        fields = version.model.fields
        self.version = version
        self.label = msgspec.Raw(
            msgspec.json.encode({"version": version.number, "sha256": version.sha256})
        )
        """The version's `ModelLabel`, encoded as JSON."""
        self.inputs = Inputs.from_model(version.model, deployed)
        schemas = build_typed_schemas(version.model, self.inputs)
        canary_only = sorted({*canary.scorer.names} - {*version.scorer.names}) if canary else []
        self.decoders = {
            schema: ApplicationDecoder(schemas[schema], fields, canary_only)
            for schema in (ScoreRequest, DecisionRequest)
        }
        self.table_decoder = TableDecoder(schemas[TableRequest], self.inputs)
        self._engine = DecisionEngine(version.scorer)
        # Replaces features that could not be decoded. Its result is discarded.
        self._placeholder_row = version.scorer.encode([version.cases[0].features]).tobytes()

    def score(self, applications: Sequence[Application]) -> list[ResultRecord]:
        pricing = self.decoders[DecisionRequest].validate_pricings(applications)
        coded = np.frombuffer(
            b"".join([application.coded or self._placeholder_row for application in applications])
        )
        results = self._engine.build_records(
            coded.reshape(len(applications), -1).T,
            pricing or (),
            [application.explain for application in applications],
            [application.term_structure for application in applications],
        )
        for index, application in enumerate(applications):
            if application.errors:
                results[index] = _merge_schema_errors(application, results[index])
        return results


def _merge_schema_errors(application: Application, result: ResultRecord) -> ResultRecord:
    """Merge schema errors with the value errors in `result`, so one response lists them all."""
    invalid_fields = {error["field"] for error in application.errors}
    value_errors = (
        [e for e in result.errors if e["field"] not in invalid_fields] if application.coded else []
    )
    return ResultRecord(None, None, [*application.errors, *value_errors])


def _check_curve_months(month_count: int) -> None:
    if month_count > MAX_BATCH_CURVE_MONTHS:
        text = (
            f"ask for curves of more than {MAX_BATCH_CURVE_MONTHS:,} months in total; "
            "send fewer with term_structure in one batch"
        )
        raise build_invalid_request_error([build_field_error("applications", "too_large", text)])


class ScoredApplication(msgspec.Struct, gc=False):
    model: LoadedModel
    application: Application
    """The application as decoded for `model`."""
    result: ResultRecord


_T = TypeVar("_T")
ResultHandler = Callable[[ScoredApplication, asyncio.Future[_T]], None]
"""Resolves a request's future from its result, at once or later. An exception fails the future."""
_PendingRequest = tuple[bytes, str, ResultHandler[Any], asyncio.Future[Any]]
"""A single request's body, its caller's name, its handler and its future."""


def _fail_future(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)


class ActiveModels:
    """The champion and any canary.

    A request uses one instance throughout, so a promotion cannot mix versions in its response.
    """

    def __init__(
        self,
        metrics: ServiceMetrics,
        champion: Version,
        deployed: Sequence[Model] = (),
        canary: Version | None = None,
        canary_fraction: float = 0.0,
    ) -> None:
        self.deployed = [*deployed, champion.model, *([canary.model] if canary else [])]
        self.champion = LoadedModel(champion, self.deployed, canary)
        self.canary = LoadedModel(canary, self.deployed) if canary else None
        self.canary_number = canary.number if canary else None
        self.canary_fraction = canary_fraction
        self._metrics = metrics
        # Salting gives each canary its own sample. A larger fraction includes a smaller one.
        self._hash = blake2b(salt=bytes.fromhex(canary.sha256)[:16] if canary else b"")
        self._hash_threshold = (
            int(canary_fraction * 2**48).to_bytes(6) if canary_fraction < 1 else b"\xff" * 65
        )
        self._pending: dict[type[ScoreRequest], list[_PendingRequest]] = defaultdict(list)
        self._chunk_rows = min(_VALUES_PER_CHUNK // len(champion.model.fields) + 1, _MAX_CHUNK_ROWS)

    def score_single(
        self, schema: type[ScoreRequest], body: bytes, caller: str, handle: ResultHandler[_T]
    ) -> asyncio.Future[_T]:
        """Queue `body` to be scored in one array with concurrent requests, then call `handle`.

        Scoring thirty applications takes little longer than scoring one. Decoding and handling are
        also faster in a loop over the group, whose code stays in the processor's caches.
        """
        future: asyncio.Future[_T] = asyncio.Future()
        pending = self._pending[schema]
        if not pending:
            call_after_turns(_BATCHING_ITERATIONS, partial(self._score_pending, schema))
        pending.append((body, caller, handle, future))
        return future

    async def score_batch(
        self, schema: type[ScoreRequest], rows: Sequence[msgspec.Raw], caller: str
    ) -> AsyncIterator[list[ScoredApplication]]:
        """Yield results for `rows` in chunks of a few milliseconds, pausing between chunks.

        Raises:
            ProblemError: The results' curves exceed `MAX_BATCH_CURVE_MONTHS`.
        """
        decode, pacer = self.champion.decoders[schema].decode, Pacer()
        texts, month_count = map(bytes, rows), 0
        while True:
            applications, curve_count = [], 0
            for text in islice(texts, self._chunk_rows):
                applications.append(application := decode(text, True))
                if application.term_structure:
                    curve_count += 1
                    if curve_count == _MAX_CURVE_CHUNK_ROWS:
                        break
                if perf_counter() > pacer.deadline:
                    break
            if not applications:
                return
            chunk = self._score_applications(schema, applications, [caller] * len(applications))
            if curve_count:
                scores = (scored.result.score for scored in chunk)
                month_count += sum(len(score.cumulative_pd or ()) for score in scores if score)
                _check_curve_months(month_count)
            yield chunk
            await pacer.pause()

    def _score_pending(self, schema: type[ScoreRequest]) -> None:
        """Score the queued requests. An unexpected error must not leave a future pending."""
        decode, requests = self.champion.decoders[schema].decode, []
        for body, caller, handle, future in self._pending.pop(schema):
            try:
                requests.append((decode(body), caller, handle, future))
            except Exception as error:
                _fail_future(future, error)
        if not requests:
            return
        applications, callers, handlers, futures = zip(*requests, strict=True)
        try:
            results = self._score_applications(schema, applications, callers)
        except Exception as error:
            for future in futures:
                _fail_future(future, error)
            return
        for scored, handle, future in zip(results, handlers, futures, strict=True):
            try:
                if not future.cancelled():
                    handle(scored, future)
            except Exception as error:
                _fail_future(future, error)

    def _score_applications(
        self,
        schema: type[ScoreRequest],
        applications: Sequence[Application],
        callers: Sequence[str],
    ) -> list[ScoredApplication]:
        """Score `applications` with the champion, then rescore the canary's sample.

        The champion scores all of them, so validity never depends on the canary's fraction.
        """
        champion = self.champion
        results = champion.score(applications)
        scored = list(map(ScoredApplication, repeat(champion), applications, results))
        if self.canary:
            self._apply_canary(self.canary, schema, scored, callers)
            self._record_metrics(self.canary, scored)
        self._record_metrics(champion, scored)
        return scored

    def _apply_canary(
        self,
        canary: LoadedModel,
        schema: type[ScoreRequest],
        scored: list[ScoredApplication],
        callers: Sequence[str],
    ) -> None:
        """Replace each sampled item of `scored` with the canary's result, if that is valid."""
        sampled, decode = {}, canary.decoders[schema].decode
        new_hash, hash_threshold = self._hash.copy, self._hash_threshold
        is_single_horizon = canary.version.model.term_structure is None
        for index, item in enumerate(scored):
            application = item.application
            if item.result.errors or (application.term_structure and is_single_horizon):
                continue
            if application.missing_canary_fields:
                for name in application.missing_canary_fields:
                    self._metrics.observe_missing_canary_fields(callers[index], name)
            elif self.canary_fraction:
                # Coded features do not depend on formatting, key order or the replica.
                id, hasher = application.application_id, new_hash()
                hasher.update(application.coded if id is None else id.encode())
                if hasher.digest() < hash_threshold:
                    sampled[index] = decode(application.text)
        results = canary.score(list(sampled.values())) if sampled else []
        for (index, application), result in zip(sampled.items(), results, strict=True):
            if not result.errors:
                scored[index] = ScoredApplication(canary, application, result)
            for error in result.errors:
                self._metrics.observe_missing_canary_fields(callers[index], error["field"])

    def _record_metrics(self, model: LoadedModel, scored: Sequence[ScoredApplication]) -> None:
        pds, warnings, rejected_count = [], [], 0
        for item in scored:
            if item.model is not model:
                continue
            if score := item.result.score:
                pds.append(score.pd)
                warnings += score.warnings
            else:
                rejected_count += 1
        self._metrics.observe_scores(model.version.number, pds, warnings, rejected_count)


class Runtime:
    """State shared by a worker's routes: the store, loaded versions, ledger writer and metrics."""

    def __init__(
        self,
        store: Store,
        initial_version: Version,
        writer: Writer,
        metrics: ServiceMetrics,
        *,
        pinned: bool,
    ) -> None:
        """Load the deployment. If `pinned`, always serve `initial_version`, with no canary."""
        self.store = store
        self.writer = writer
        self.metrics = metrics
        self._pinned = pinned
        self._failure: dict[str, object] | None = None
        self._identity = store.read_identity()
        self._deployment = store.read_deployment()
        self.models, error = self._load_models(initial_version)
        self._report_load_status(error)

    async def poll_changes(self) -> None:
        """Poll the store for promotions, rollbacks and canary changes until cancelled."""
        while True:
            await asyncio.sleep(max(self.store.poll_seconds, RETRY_SECONDS if self._failure else 0))
            try:
                loaded = await asyncio.to_thread(self._load_if_changed)
            except Exception as error:  # On any store failure, keep serving the loaded versions.
                self._report_load_status(error)
                continue
            if loaded:
                self._swap_models(loaded[0])
                self._report_load_status(loaded[1])

    def _load_if_changed(self) -> tuple[ActiveModels, StoreError | None] | None:
        deployment, champion = self.store.read_deployment(), self.models.champion.version
        keep_champion = self._pinned or (
            champion.number == deployment.champion and champion.is_current()
        )
        if keep_champion and deployment == self._deployment and not self._failure:
            return None
        if not (
            keep_champion
            or self.store.holds(champion.sha256)
            or self.store.read_identity() == self._identity
        ):
            raise StoreError(
                "The store was replaced by another, and the ledger belongs to the old one. "
                "Run `pdscore adopt` and restart, or give another --ledger."
            )
        self._deployment = deployment
        return self._load_models(
            champion if keep_champion else self.store.load(deployment.champion)
        )

    def _load_models(self, champion: Version) -> tuple[ActiveModels, StoreError | None]:
        """Load the deployment. If the canary fails, return `champion` alone with the error."""
        deployment = self._deployment
        deployed = self.store.load_deployed_models(deployment)
        if self._pinned or deployment.canary is None:
            return ActiveModels(self.metrics, champion, deployed), None
        try:
            canary = self.store.load(deployment.canary)
        except StoreError as error:
            return ActiveModels(self.metrics, champion, deployed), error
        return ActiveModels(self.metrics, champion, deployed, canary, deployment.share), None

    def _swap_models(self, models: ActiveModels) -> None:
        previous, self.models = self.models, models
        champion = models.champion.version
        if champion is not previous.champion.version:
            log("info", "model_loaded", version=champion.number, sha256=champion.sha256)
        if (models.canary_number, models.canary_fraction) != (
            previous.canary_number,
            previous.canary_fraction,
        ):
            log(
                "info", "canary_changed", version=models.canary_number, share=models.canary_fraction
            )

    def _report_load_status(self, error: Exception | None) -> None:
        models = self.models
        failure: dict[str, object] | None = None
        champion = models.champion.version.number
        if error:
            is_expected = isinstance(error, StoreError | OSError)
            failure = {"message": str(error)} if is_expected else describe_exception(error)
            if failure != self._failure:
                self.metrics.observe_load_failure()
                log("error", "model_load_failed", serving=champion, **failure)
        self._failure = failure
        self.metrics.set_deployment(
            champion, models.canary_number, models.canary_fraction, stale=bool(error)
        )
