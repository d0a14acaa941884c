import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
import pytest
from obstore.store import LocalStore, S3Store

from pdscore.model_store import Store, artifact
from pdscore.scoring.errors import PDScoreError, StoreError
from pdscore.scoring.fields import NumberField
from tests.contract.changes import add_fields, change_field
from tests.models import build_artifact, build_small_model
from tests.serving import run_stub_server

# Saves, promotes and rolls back, and exits without cleanup at the nth file operation.
CRASH_SCRIPT = """
import os, sys
from pdscore.model_store import Store
from tests.models import build_artifact

artifact = build_artifact()
for step in range(1000):
    store = Store(f"{sys.argv[1]}/{step}")
    if not (child := os.fork()):
        operations = iter(range(step))
        def exit_at_step(event, arguments):
            if event in ("open", "os.mkdir", "os.rename", "os.chmod") and next(operations, -1) < 0:
                os._exit(9)
        sys.addaudithook(exit_at_step)
        store.save(artifact), store.promote(store.save(artifact).number), store.rollback()
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break
"""


@pytest.fixture
def store(empty_store):
    empty_store.save(build_artifact())
    return empty_store


def open_raw_store(store):
    """Open the files of `store` directly, bypassing pdscore."""
    if store.location.startswith("s3://"):
        return S3Store.from_url(store.location, client_options={"allow_http": True})
    return LocalStore(store.path, automatic_cleanup=True, mkdir=True)


def read_file(store, path):
    return bytes(open_raw_store(store).get(path).bytes())


def list_paths(store):
    return [entry["path"] for entry in open_raw_store(store).list().collect()]


def rewrite_with_hashes(store, change):
    document = json.loads(read_file(store, "1/model.json"))
    change(document)
    open_raw_store(store).put("1/model.json", json.dumps(document).encode())
    hashes = {f: hashlib.sha256(read_file(store, f"1/{f}")).hexdigest() for f in artifact.FILES}
    open_raw_store(store).put(f"1/{artifact.HASHES}", artifact.format_hash_listing(hashes))


def test_saved_version_round_trips(store):
    version, saved = store.load(), build_artifact()
    assert version.model == saved.model
    assert (version.pipeline, version.metrics) == (saved.pipeline, saved.metrics)
    assert version.sha256 == hashlib.sha256(read_file(store, "1/model.json")).hexdigest()


@pytest.mark.parametrize("limits", [{}, {"minimum": 300}, {"minimum": -8, "maximum": -2}])
def test_field_without_training_range_gets_valid_cases(store, limits):
    model = add_fields(NumberField(name="x", **limits))
    cases = store.save(build_artifact(model)).cases
    assert all(case.pd == pytest.approx(0.0474, abs=1e-4) for case in cases)


def test_only_first_version_is_promoted_automatically(store):
    assert store.save(build_artifact()).number == 2
    assert (store.versions(), store.champion()) == ([1, 2], 1)


def test_rollback_reverses_promotions(store):
    for _ in range(2):
        store.promote(store.save(build_artifact()).number)
    store.promote(3)
    assert [store.rollback().version for _ in range(2)] == [2, 1]
    with pytest.raises(StoreError, match="no earlier champion"):
        store.rollback()
    assert [change.version for change in store.history()] == [1, 2, 3, 2, 1]


def test_failed_check_requires_recorded_reason(empty_store):
    store = empty_store
    store.save(build_artifact(passes=False))
    with pytest.raises(StoreError, match="has no champion"):
        store.load()
    for reason in (None, " "):
        with pytest.raises(StoreError, match="failed its checks:\n  - ranking"):
            store.promote(1, force=reason)
    store.promote(1, force="Signed off by validation")
    (change,) = store.history()
    assert (change.reason, len(change.failed_checks)) == ("Signed off by validation", 1)
    assert change.by
    assert change.at


@pytest.mark.parametrize("name", [*artifact.FILES, artifact.HASHES])
@pytest.mark.parametrize("damage", ["one byte", "truncated", "absent"])
def test_corrupt_file_is_rejected(store, name, damage):
    content = bytearray(read_file(store, f"1/{name}"))
    content[len(content) // 2] ^= 1
    open_raw_store(store).put(f"1/{name}", bytes(content if damage == "one byte" else content[:20]))
    if damage == "absent":
        open_raw_store(store).delete(f"1/{name}")
    # In a bucket, a version without its hashes is one whose upload has not finished.
    unfinished = (name, damage) == (artifact.HASHES, "absent") and "://" in store.location
    with pytest.raises(StoreError, match="no model" if unfinished else r"Version 1 .* is damaged"):
        store.load()


def test_newer_format_is_rejected(store):
    rewrite_with_hashes(store, lambda document: document.update(format=99, extra=1))
    with pytest.raises(StoreError, match=r"format 99, which is newer.*Upgrade"):
        store.load()


def test_reference_case_mismatch_is_rejected(store):
    rewrite_with_hashes(store, lambda document: document["model"].update(baseline=-3.0001))
    with pytest.raises(StoreError, match="reference cases"):
        store.load()


def test_corrupt_version_cannot_be_promoted_but_can_be_replaced(store):
    store.save(build_artifact())
    store.save(build_artifact())
    for number in (1, 2):
        open_raw_store(store).put(f"{number}/model.json", b"")
    with pytest.raises(StoreError, match="damaged"):
        store.promote(2)
    assert store.promote(3).version == 3


def test_missing_version_error_lists_versions(store, tmp_path):
    with pytest.raises(StoreError, match=r"no version 7\. Its versions: 1"):
        store.load(7)
    with pytest.raises(StoreError, match="holds no model"):
        Store(tmp_path / "elsewhere").load()


@pytest.mark.parametrize("count", [4, pytest.param(12, marks=pytest.mark.system)])
def test_concurrent_saves_get_distinct_versions(empty_store, count):
    artifacts = [build_artifact(build_small_model(baseline=-float(n))) for n in range(count)]
    with ThreadPoolExecutor(count) as pool:
        saved = list(pool.map(empty_store.save, artifacts))
    assert sorted(version.number for version in saved) == list(range(1, count + 1))
    assert [version.model for version in saved] == [item.model for item in artifacts]
    assert empty_store.champion() == 1


def test_concurrent_promotions_are_recorded_or_rejected(store):
    numbers = [store.save(build_artifact()).number for _ in range(8)]

    def promote(number):
        with suppress(StoreError):
            return Store(store.location).promote(number).version

    with ThreadPoolExecutor(8) as pool:
        promoted = list(filter(None, pool.map(promote, numbers)))
    assert promoted
    assert sorted(change.version for change in store.history()) == [1, *promoted]


def test_identity_is_equal_only_for_copies(store, tmp_path):
    identity = store.read_identity()
    store.promote(store.save(build_artifact(build_small_model(baseline=-2))).number)
    copy, other = Store(tmp_path / "copy"), Store(tmp_path / "other")
    for path in list_paths(store):
        open_raw_store(copy).put(path, read_file(store, path))
    other.save(build_artifact(build_small_model(baseline=-1)))
    assert (store.read_identity(), copy.read_identity(), copy.champion()) == (identity, identity, 2)
    assert other.read_identity() != identity
    assert (copy.holds(store.load(2).sha256), other.holds(identity)) == (True, False)


def test_reader_detects_replaced_store(store):
    store.promote(store.save(build_artifact()).number)
    old = store.load(1)
    assert (store.champion(), old.is_current()) == (2, True)
    open_raw_store(store).delete(list_paths(store))
    new = Store(store.location)
    for baseline in (-1, -2, -4):
        new.save(build_artifact(build_small_model(baseline=baseline)))
    new.promote(3)
    assert (store.champion(), old.is_current()) == (3, False)


def test_canary_is_ended_by_stop_promote_and_rollback(store):
    for _ in range(2):
        store.save(build_artifact())

    def get_deployment_state():
        deployment = store.read_deployment()
        return deployment.champion, deployment.canary, deployment.share

    for end, champion in (
        (store.stop_canary, 1),
        (store.rollback, 1),  # There is no earlier champion.
        (lambda: store.promote(1), 1),
        (lambda: store.promote(2), 2),
        (store.rollback, 2),
    ):
        before = store.champion()
        store.start_canary(3, 0)
        store.start_canary(3, 0.25)
        assert get_deployment_state() == (before, 3, 0.25)
        end()
        assert get_deployment_state() == (champion, None, 0)
    assert store.read_deployment().deployed == (1, 2, 3)
    recorded = [(change.action, change.version, change.share) for change in store.history()]
    assert recorded[1:4] == [("canary", 3, 0), ("canary", 3, 0.25), ("stop_canary", 3, None)]


def test_canary_requires_champion_valid_share_and_passed_checks(empty_store):
    for passes in (False, True):
        empty_store.save(build_artifact(passes=passes))
    with pytest.raises(StoreError, match="no champion"):
        empty_store.start_canary(2, 0.1)
    empty_store.promote(2)
    for version, fraction, cause in (
        (1, 0.1, "failed its checks"),
        (1, 0, "failed its checks"),
        (2, 0.1, "is the champion"),
        (9, 0.1, "no version 9"),
        *((1, fraction, "from 0 to 1") for fraction in (-0.1, 5, float("nan"))),
    ):
        with pytest.raises(PDScoreError, match=cause):
            empty_store.start_canary(version, fraction)
    with pytest.raises(StoreError, match="no canary"):
        empty_store.stop_canary()
    with pytest.raises(StoreError, match="failed its checks"):
        empty_store.load_servable(1)
    change = empty_store.start_canary(1, 0.1, force="A trial that validation agreed to")
    assert (change.reason, len(change.failed_checks)) == ("A trial that validation agreed to", 1)
    assert empty_store.load_servable(1).number == 1


def test_breaking_rules_differ_for_promotion_canary_and_shadow(store):
    full = build_small_model()
    reduced = build_small_model(fields=full.fields[:2], curves=full.curves[:2], bands=())
    assert store.promote(store.save(build_artifact(reduced)).number).breaking == ()

    assert store.start_canary(1, 0.5).breaking == ()
    with pytest.raises(StoreError, match="is a new field"):
        store.promote(1)

    narrower = store.save(build_artifact(change_field("income", maximum=1e6))).number
    store.start_canary(narrower, 0)
    with pytest.raises(StoreError, match="income no longer accepts"):
        store.start_canary(narrower, 0.5)
    assert store.start_canary(narrower, 0.5, allow_breaking=True).breaking
    assert [len(m.fields) for m in store.load_deployed_models(store.read_deployment())][:2] == [
        len(reduced.fields),
        len(full.fields),
    ]


@pytest.mark.parametrize("location", ["gs://bucket/models", "s3://", Path("s3://bucket/models")])
def test_unsupported_url_is_rejected(location):
    with pytest.raises(StoreError, match="s3://bucket/prefix"):
        Store(location)


@pytest.mark.system
def test_interrupted_upload_is_skipped(bucket):
    bucket.save(build_artifact())
    files = list(build_artifact().serialize_files().items())
    for written in range(1, len(files)):
        number = bucket.versions()[-1] + 1
        for name, content in files[:written]:
            open_raw_store(bucket).put(f"{number}/{name}", content)
        assert number not in bucket.versions()
        assert bucket.save(build_artifact()).number == number + 1


@contextmanager
def run_proxy(minio, monkeypatch, relay):
    """Run a proxy in front of MinIO.

    `relay(request, forward)` returns the response, or None to reset the connection.
    """

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {**self.headers, "accept-encoding": "identity"}
            request = upstream.build_request(self.command, self.path, content=body, headers=headers)
            if (response := relay(request, upstream.send)) is None:
                reset = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
                os.close(self.connection.detach())
                return
            self.send_response_only(response.status_code)
            for header in response.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_PUT = handle_request

    address = minio.environment["AWS_ENDPOINT_URL"]
    with (
        httpx.Client(base_url=address, trust_env=False) as upstream,
        run_stub_server(Handler) as url,
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield


@pytest.mark.system
@pytest.mark.parametrize("stored", [False, True])
def test_write_is_saved_once_after_connection_reset(bucket, minio, monkeypatch, stored):
    dropped = set()

    def drop_first_writes(request, forward):
        if request.method != "PUT" or request.url.path in dropped:
            return forward(request)
        dropped.add(request.url.path)
        if stored:
            forward(request)
        return None

    with run_proxy(minio, monkeypatch, drop_first_writes):
        Store(bucket.location).save(build_artifact())
    assert (bucket.versions(), bucket.champion(), len(bucket.history())) == ([1], 1, 1)
    assert {Path(path).name for path in dropped} >= {
        *build_artifact().serialize_files(),
        "change.json",
    }


@pytest.mark.system
def test_server_without_conditional_writes_is_read_only(bucket, minio, monkeypatch):
    def accept_every_write(request, forward):
        if request.method == "PUT":
            written.append(request.url.path)
            return httpx.Response(200, headers={"ETag": '"0"', "Content-Length": "0"})
        return forward(request)

    written = []
    for _ in range(2):
        bucket.save(build_artifact())
    with run_proxy(minio, monkeypatch, accept_every_write):
        store = Store(bucket.location)
        assert store.load().number == 1
        for write in (lambda: store.save(build_artifact()), lambda: store.promote(2)):
            with pytest.raises(StoreError, match="ignores conditional writes"):
                write()
    assert {Path(path).name for path in written} == {".conditional-write-test"}


@pytest.mark.system
def test_denied_or_missing_bucket_raises_read_error(bucket, monkeypatch):
    with pytest.raises(StoreError, match=r"Cannot read the store s3://absent/models.*NoSuchBucket"):
        Store("s3://absent/models").load()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    with pytest.raises(StoreError, match=r"Cannot read the store.*403") as raised:
        Store(bucket.location).load()
    assert "made-up-secret" not in str(raised.value)


@pytest.mark.system
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_store_is_consistent_after_crash_at_any_step(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", CRASH_SCRIPT, tmp_path], cwd=root, check=True, timeout=300
    )
    states = set()
    for store in map(Store, tmp_path.iterdir()):
        assert all(store.load(number).model == build_small_model() for number in store.versions())
        states.add((len(store.versions()), len(store.history())))
        assert store.promote(store.save(build_artifact()).number).version == store.champion()
    assert states == {(0, 0), (1, 0), (1, 1), (2, 1), (2, 2), (2, 3)}
