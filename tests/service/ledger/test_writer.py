import asyncio
import os
import random
import threading
from pathlib import Path

import pytest

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import (
    Entry,
    KeyReusedError,
    Retry,
    Write,
    Writer,
    decisions,
    generate_ids,
    locate,
    lookups,
)
from pdscore.service.ledger.responses import join_batch_response, restore_response
from tests.service.ledger.helpers import build_entries, read_column

pytestmark = pytest.mark.anyio

RETRY = Retry.from_body("web", "key", b'{"a": 1, "b": 2}')


def build_batch(count):
    """Return `count` entries and their batch response."""
    entries = build_entries(count)
    responses = [
        restore_response(entry.id, None, entry.version, entry.sha256, entry.answer)
        for entry in entries
    ]
    return entries, join_batch_response(b"{}", responses)


def test_ids_are_unique_and_time_ordered():
    first, second = generate_ids(1000), generate_ids(1000)
    assert len({id[12:] for id in first + second}) == 2000
    assert first[0][:12] <= second[0][:12]
    assert generate_ids(0) == []


async def test_concurrent_writes_share_a_commit(ledger):
    ticks = iter(range(1000))
    writes = [build_entries(count) for count in (1, 200, 1, 65)]
    async with Writer(ledger.location, lambda: next(ticks)) as writer:
        await asyncio.gather(*map(writer.record, map(Write, writes)))
        assert sorted(read_column(ledger)) == sorted(
            entry.id for entries in writes for entry in entries
        )
    assert len(set(read_column(ledger, "decided_at"))) == 1


async def test_concurrent_lookups_share_a_query_for_each_set_of_callers(ledger, monkeypatch):
    find_decisions, group_sizes = lookups.find_decisions, []

    def record_group_size(ledger, ids, callers):
        group_sizes.append(len(ids))
        return find_decisions(ledger, ids, callers)

    monkeypatch.setattr(lookups, "find_decisions", record_group_size)
    web, branch = build_entries(caller="web") + build_entries(caller="branch")
    ids = [branch.id, web.id, "0" * 32, "not an id\0", web.id]
    async with Writer(ledger.location) as writer:
        await writer.record(Write([web, branch]))
        writer.find_decision(web.id, None).cancel()
        records = await asyncio.gather(
            *(writer.find_decision(id, x) for x in (frozenset({"web"}), None) for id in ids)
        )
        assert (await writer.find_decision(branch.id, None)).id == branch.id
    assert [record and record.caller for record in records] == [
        *(None, "web", None, None, "web"),
        *("branch", "web", None, None, "web"),
    ]
    assert group_sizes == [6, 5, 1]


async def test_key_is_claimed_once_across_writes_and_replicas(ledger):
    async with Writer(ledger.location) as first_writer, Writer(ledger.location) as second_writer:
        for key in map(str, range(20)):
            retry = RETRY._replace(key=key)
            batches = [build_batch(2) for _ in range(6)]
            results = await asyncio.gather(
                *(
                    writer.record(Write(entries, retry, response))
                    for (entries, response), writer in zip(
                        batches, [first_writer, second_writer] * 3, strict=True
                    )
                )
            )
            winner_index = results.index(None)
            assert (
                results[:winner_index] + results[winner_index + 1 :]
                == [batches[winner_index][1]] * 5
            )
    assert len(read_column(ledger)) == 40


async def test_key_is_scoped_to_caller_and_body(ledger):
    async with Writer(ledger.location) as writer:
        assert await writer.find_first_response(RETRY) is None
        entries, first = build_batch(1)
        await writer.record(Write(entries, RETRY, first))
    async with Writer(ledger.location) as writer:
        assert (
            await writer.find_first_response(Retry.from_body("web", "key", b'{"b":2,"a":1}'))
            == first
        )
        changed = Retry.from_body("web", "key", b'{"a": 1, "b": 3}')
        rejected, stored = (
            writer.record(Write(build_entries(), changed, first)),
            writer.record(Write(build_entries())),
        )
        for attempt in (rejected, writer.find_first_response(changed)):
            with pytest.raises(KeyReusedError):
                await attempt
        await stored
        assert (
            await writer.record(Write(build_entries(), RETRY._replace(caller="branch"), first))
            is None
        )
    assert len(read_column(ledger)) == 3


async def test_failed_commit_stores_neither_decisions_nor_key(ledger, caplog):
    [entry], response = build_batch(1)
    async with Writer(ledger.location) as writer:
        with pytest.raises(LedgerError, match=r"^The ledger is unavailable\.$"):
            await writer.record(Write([entry, entry], RETRY, response))
        assert read_column(ledger) == []
        assert await writer.record(Write([entry], RETRY, response)) is None
    assert "unique" in caplog.text.lower()
    assert entry.id not in caplog.text


async def test_full_queue_rejects_writes_immediately(ledger):
    async with Writer(ledger.location) as writer:
        writer.MAX_PENDING_DECISIONS = 3
        accepted, rejected = (
            writer.record(Write(build_entries(3))),
            writer.record(Write(build_entries())),
        )
        assert "Too many" in str(rejected.exception())
        await accepted
        await writer.record(Write(build_entries()))
    assert len(read_column(ledger)) == 4


async def test_hung_database_times_out_and_recovers(ledger, monkeypatch):
    released, commit = threading.Event(), decisions.commit

    def blocking_commit(*args, **kwargs):
        released.wait()
        return commit(*args, **kwargs)

    monkeypatch.setattr(decisions, "commit", blocking_commit)
    async with Writer(ledger.location) as writer:
        writer.TIMEOUT_SECONDS = 0.05
        with pytest.raises(LedgerError, match="not responding"):
            await writer.record(Write(build_entries()))
        writer.TIMEOUT_SECONDS = 90
        assert not await writer.is_writable()
        released.set()
        async with asyncio.timeout(90):
            while not await writer.is_writable():
                await asyncio.sleep(0.01)


async def test_exit_flushes_pending_writes(ledger, store):
    async with Writer(ledger.location) as writer:
        writer.record(Write(build_entries(5))).cancel()
        writer.count_invalid(store.load(), "web", [[{"field": "Jane Doe", "code": "unknown"}]])
    assert len(read_column(ledger)) == 5
    assert read_column(ledger, "field", "refusals") == ["", ""]


async def test_write_to_deleted_file_fails(tmp_path):
    location = locate(None, tmp_path / "models")
    async with Writer(location) as writer:
        await writer.record(Write(build_entries()))
        for path in tmp_path.iterdir():
            os.remove(path)
        with pytest.raises(LedgerError):
            await writer.record(Write(build_entries()))
        assert not Path(location.url).exists()


async def test_bulk_insert_preserves_values_with_constant_columns(ledger):
    rng, expected = random.Random(0), {}
    async with Writer(ledger.location) as writer:
        for count in (1, 2, 3, 64, 65, 130):
            entries = [
                entry._replace(application_id=rng.choice([None, None, "A"]), approved=int(n != 1))
                for n, entry in enumerate(build_entries(count))
            ]
            await writer.record(Write(entries))
            expected |= {entry.id: entry for entry in entries}
    with ledger.transaction("read") as database:
        stored = database.execute(f"SELECT {', '.join(Entry._fields)} FROM decisions")
    assert {row[0]: row for row in stored} == expected
