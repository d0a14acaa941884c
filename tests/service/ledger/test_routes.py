import json
from datetime import date
from itertools import permutations

import pytest

from tests.lender import Clock
from tests.models import APPLICATION
from tests.service.ledger.helpers import COSTS, build_request, read_column
from tests.serving import open_client

pytestmark = pytest.mark.anyio

KEYS = {"web": "w" * 32, "branch": "b" * 32, "servicing": "s" * 32 + " grant=*"}
SERVICING = {"Authorization": f"Bearer {'s' * 32}"}
APPROVE = {"action": "approve", "reason": "Income verified", "by": "u-204"}
DECLINE = {"action": "decline", "reason": "Payslips forged", "by": "u-7"}
BRANCH = {"Authorization": f"Bearer {KEYS['branch']}"}
EMPTY_RECEIPT = {"recorded": 0, "corrected": 0, "repeated": 0, "after_default": 0, "errors": []}


@pytest.fixture
def clock():
    return Clock(date(2024, 1, 15))


@pytest.fixture
async def client(store, ledger, clock):
    async with open_client(store, keys=KEYS, clock=clock, ledger=ledger.location.url) as client:
        yield client


@pytest.fixture
async def decision_id(client, clock):
    """The id of a decision on application A-1, two years ago."""
    response = await client.post("/v1/decisions", json=build_request("A-1"))
    clock.today = date(2026, 1, 15)
    return response.json()["id"]


async def post_reports(client, *reports, **options):
    keys = ("id", "outcome", "date", "caller", "correction", "correction_number")
    outcomes = [dict(zip(keys, report, strict=False)) for report in reports]
    response = await client.post("/v1/outcomes", json={"outcomes": outcomes}, **options)
    return response.raise_for_status().json()


async def list_decision_ids(client, application_id, limit=20, **options):
    """Return the decision ids of `application_id` from all pages."""
    ids, query = [], {"application_id": application_id, "limit": limit}
    while True:
        page = (await client.get("/v1/decisions", params=query, **options)).json()
        ids += [decision["id"] for decision in page["decisions"]]
        if page["next"] is None:
            return ids
        query["after"] = page["next"]


async def get_outcome_state(client, id):
    stored = (await client.get(f"/v1/decisions/{id}")).json()
    return stored["outcome"], stored["outcome_date"], len(stored["outcome_history"])


async def get_outcomes(client, ids):
    return [(await get_outcome_state(client, id))[0] for id in ids]


async def create_quote(client, threshold=1):
    """Decide application A-2 and return the id. A `threshold` of 1 approves, and 0 declines."""
    body = build_request("A-2", pricing={"threshold": threshold})
    return (await client.post("/v1/decisions", json=body)).json()["id"]


async def test_stored_decision_matches_response(client):
    body = build_request("Ä'?%s-1", explain=True)
    single = await client.post("/v1/decisions", json=body)
    batch = await client.post("/v1/decisions/batch", json={"applications": [{}, body]})
    for response, result in ((single, single.json()), (batch, batch.json()["results"][1])):
        request_id = response.headers["x-request-id"]
        assert (await client.get(f"/v1/decisions/{result['id']}")).json() == result | {
            "decided_at": "2024-01-15T12:00:00Z",
            "caller": "web",
            "request_id": request_id,
            "trace_id": None,
            "overrides": [],
            "final_action": result["decision"]["action"],
            "features": APPLICATION,
            "pricing": COSTS,
            "outcome": None,
            "outcome_date": None,
            "outcome_history": [],
        }


async def test_caller_reads_only_its_decisions(client, decision_id):
    assert (await client.get(f"/v1/decisions/{decision_id}", headers=BRANCH)).status_code == 404
    for id in ("0" * 32, "A-1", "%00", "%ED%A0%80"):
        assert (await client.get(f"/v1/decisions/{id}")).status_code == 404


async def test_access_to_other_callers_requires_grant(client, decision_id):
    default = ("A-1", "default", "2026-01-15")
    for id in (decision_id, "A-1"):
        receipt = await post_reports(client, (id, *default[1:]), headers=BRANCH)
        assert [error["code"] for error in receipt["errors"]] == ["unknown_id"]
    path = f"/v1/decisions/{decision_id}/overrides"
    assert (await client.post(path, json=APPROVE, headers=BRANCH)).status_code == 404

    branch_id = (
        await client.post("/v1/decisions", json=build_request("A-1"), headers=BRANCH)
    ).json()["id"]
    assert await list_decision_ids(client, "A-1") == [decision_id]
    assert await list_decision_ids(client, "A-1", headers=SERVICING) == [decision_id, branch_id]
    [error] = (await post_reports(client, default, headers=SERVICING))["errors"]
    assert "several callers" in error["message"]
    assert (await post_reports(client, (*default, "branch"), headers=SERVICING))["recorded"] == 1
    assert (await get_outcome_state(client, decision_id))[0] is None
    assert (await post_reports(client, default))["recorded"] == 1
    assert (await get_outcome_state(client, decision_id))[0] == "default"


async def test_application_decisions_are_paginated(client):
    name = "Ä'?%s&1"
    batch = {"applications": [build_request(name), build_request("other")] * 6}
    responses = (await client.post("/v1/decisions/batch", json=batch)).json()["results"][::2]
    for limit in (1, 3, 4, 100):
        assert await list_decision_ids(client, name, limit) == [
            response["id"] for response in responses
        ]
    page = (await client.get("/v1/decisions", params={"application_id": name})).json()
    assert page["decisions"][0] == (await client.get(f"/v1/decisions/{responses[0]['id']}")).json()
    assert await list_decision_ids(client, "nobody") == []
    for query in ("", "application_id=%00", "application_id=a&limit=0", "application_id=a&after=x"):
        assert (await client.get(f"/v1/decisions?{query}")).status_code == 422


async def test_stored_decision_includes_request_and_trace_ids(client):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"X-Request-Id": "req-1", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    id = (await client.post("/v1/decisions", json=build_request(), headers=headers)).json()["id"]
    stored = (await client.get(f"/v1/decisions/{id}")).json()
    assert (stored["request_id"], stored["trace_id"]) == ("req-1", trace)


async def test_override_is_idempotent(client, decision_id):
    async def post_override(body, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return await client.post(
            f"/v1/decisions/{decision_id}/overrides", json=body, headers=headers
        )

    before = (await client.get(f"/v1/decisions/{decision_id}")).json()
    first, retry = await post_override(APPROVE, "k"), await post_override(APPROVE)
    metadata = {"caller": "web", "recorded_at": "2026-01-15T12:00:00Z"}
    assert first.json() == retry.json() == APPROVE | metadata
    assert "idempotent-replayed" in retry.headers.keys() - first.headers.keys()
    await post_override(DECLINE)

    # Neither kind of late retry undoes the later override.
    for key in ("k", '"k"'):
        assert (await post_override(APPROVE, key)).json() == first.json()
    assert (await post_override(APPROVE)).status_code == 409
    assert (await post_override(DECLINE, "k")).status_code == 422
    changes = {"overrides": [APPROVE | metadata, DECLINE | metadata], "final_action": "decline"}
    assert (await client.get(f"/v1/decisions/{decision_id}")).json() == before | changes
    await post_override(APPROVE, "new")
    assert (await client.get(f"/v1/decisions/{decision_id}")).json()["final_action"] == "approve"


async def test_override_count_is_limited(client, decision_id, monkeypatch):
    monkeypatch.setattr("pdscore.service.ledger.overrides.MAX_OVERRIDES", 1)
    path = f"/v1/decisions/{decision_id}/overrides"
    responses = [await client.post(path, json=body) for body in (APPROVE, DECLINE, APPROVE)]
    assert [response.status_code for response in responses] == [200, 409, 200]


@pytest.mark.parametrize(
    ("key", "value"), [("action", "refer"), ("reason", " "), ("reason", "\0"), ("by", None)]
)
async def test_override_requires_action_reason_and_author(client, decision_id, key, value):
    response = await client.post(
        f"/v1/decisions/{decision_id}/overrides", json=APPROVE | {key: value}
    )
    assert [error["field"] for error in response.json()["errors"]] == [key]


@pytest.mark.parametrize(
    ("thresholds", "overridden", "override", "expected_index"),
    [((0, 0), 0, APPROVE, 0), ((0, 0, 0), 1, APPROVE, 1), ((1, 1), 1, DECLINE, 0)],
)
async def test_outcome_matches_quote_approved_after_overrides(
    client, thresholds, overridden, override, expected_index
):
    quotes = [build_request("A-2", pricing={"threshold": threshold}) for threshold in thresholds]
    response = await client.post("/v1/decisions/batch", json={"applications": quotes})
    ids = [result["id"] for result in response.json()["results"]]
    await client.post(f"/v1/decisions/{ids[overridden]}/overrides", json=override)
    await post_reports(client, ("A-2", "default", "2024-01-15"))
    assert [id for id in ids if (await get_outcome_state(client, id))[0]] == [ids[expected_index]]


async def test_retry_returns_identical_bytes(client, ledger):
    escaped_request = build_request('"score":\\ é', explain=True)
    rows = [
        escaped_request,
        build_request("B", {"x": 1}),
        {},
        build_request(None, pricing={"threshold": 0}),
    ]
    for path, body in (
        ("", escaped_request),
        ("/batch", {"applications": rows}),
        ("/batch", {"applications": []}),
    ):
        headers = {"Idempotency-Key": str(len(str(body))), "Content-Type": "application/json"}
        first = await client.post(f"/v1/decisions{path}", json=body, headers=headers)
        respaced = json.dumps(body, indent=2, sort_keys=True)
        retry = await client.post(f"/v1/decisions{path}", content=respaced, headers=headers)
        assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
    assert len(read_column(ledger)) == 3


async def test_retry_of_unsortable_row_requires_same_key_order(client):
    async def post(keys):
        batch = {"applications": [build_request("A"), dict.fromkeys(map(str, keys))]}
        return await client.post("/v1/decisions/batch", json=batch, headers=headers)

    headers = {"Idempotency-Key": "k"}
    keys = range(30_000)
    assert (await post(keys)).raise_for_status().content == (await post(keys)).content
    assert (await post(reversed(keys))).json()["errors"][0]["code"] == "reused"


async def test_keyed_batch_deduplicates_stored_errors(client, ledger):
    batch = {"applications": [build_request(features={})] * 2000}
    response = await client.post(
        "/v1/decisions/batch", json=batch, headers={"Idempotency-Key": "k"}
    )
    [stored] = read_column(ledger, "length(results || errors)", "retries")
    assert stored < len(response.request.content) / 5


async def test_request_with_bom_and_nulls_round_trips(client):
    body = build_request(pricing=COSTS | {"threshold": None}, explain=None)
    text, headers = json.dumps(body).encode("utf-8-sig"), {"Content-Type": "application/json"}
    id = (await client.post("/v1/decisions", content=text, headers=headers)).json()["id"]
    assert (await client.get(f"/v1/decisions/{id}")).json()["pricing"] == COSTS


async def test_scores_store_nothing(client, ledger):
    for features in (APPLICATION, {}):
        await client.post("/v1/score", json={"features": features})
    await client.get("/readyz")
    assert read_column(ledger) == read_column(ledger, "day", "refusals") == []


async def test_repeats_are_ignored_and_corrections_keep_history(client, decision_id):
    original, correction = (
        (decision_id, "default", "2024-09-30"),
        ("A-1", "repaid", "2024-09-30", None, True),
    )
    assert await post_reports(client, original, original) == EMPTY_RECEIPT | {
        "recorded": 1,
        "repeated": 1,
    }
    assert await post_reports(client, correction) == EMPTY_RECEIPT | {"corrected": 1}
    assert await post_reports(client, original, correction) == EMPTY_RECEIPT | {"repeated": 2}
    stored = (await client.get(f"/v1/decisions/{decision_id}")).json()
    assert stored["outcome"] == "repaid"
    metadata = {"date": "2024-09-30", "recorded_at": "2026-01-15T12:00:00Z"}
    assert stored["outcome_history"] == [
        {"outcome": "default", "caller": "web", **metadata},
        {"outcome": "repaid", "caller": "web", **metadata},
    ]


@pytest.mark.parametrize("order", [1, -1])
async def test_first_default_wins_in_any_report_order(client, decision_id, order):
    months = {"03": "performing", "06": "default", "07": "default", "12": "repaid"}
    for month, status in list(months.items())[::order]:
        await post_reports(client, (decision_id, status, f"2024-{month}-28"))
    assert await get_outcome_state(client, decision_id) == ("default", "2024-06-28", 4)
    assert (await post_reports(client, (decision_id, "repaid", "2025-01-31")))["after_default"] == 1


async def test_earlier_dated_report_does_not_replace_state(client, decision_id):
    await post_reports(client, (decision_id, "repaid", "2024-12-31"))
    await post_reports(client, (decision_id, "performing", "2024-06-30"))
    assert await get_outcome_state(client, decision_id) == ("repaid", "2024-12-31", 2)


async def test_application_id_stays_matched_to_approved_quote(client):
    ids = [await create_quote(client, threshold) for threshold in (0, 1, 0)]
    await post_reports(client, ("A-2", "performing", "2024-01-15"))
    ids.append(await create_quote(client))
    await post_reports(client, ("A-2", "default", "2024-01-16"))
    assert await get_outcomes(client, ids) == [None, "default", None, None]


async def test_outcome_after_lapsed_offer_matches_new_quote(client, clock):
    lapsed, default = ("A-2", "not_taken", "2024-02-14"), ("A-2", "default", "2024-09-30")
    ids = [await create_quote(client)]
    clock.today = date(2024, 3, 1)
    await post_reports(client, lapsed)
    ids.append(await create_quote(client))
    clock.today = date(2024, 10, 1)
    await post_reports(client, default)
    assert await get_outcomes(client, ids) == ["not_taken", "default"]
    assert await post_reports(client, lapsed, default) == EMPTY_RECEIPT | {"repeated": 2}


@pytest.mark.parametrize("uploads", [[(0, 1), (2,)], [(0, 1, 2)], [(2, 1, 0)]])
async def test_outcome_skips_quotes_marked_not_taken(client, uploads):
    ids = [await create_quote(client) for _ in range(3)]
    reports = [(id, "not_taken", "2024-01-15") for id in ids[::2]]
    reports.append(("A-2", "performing", "2024-01-15"))
    for upload in uploads:
        await post_reports(client, *(reports[index] for index in upload))
    assert await get_outcomes(client, ids) == ["not_taken", "performing", "not_taken"]


@pytest.mark.parametrize(("day", "threshold"), [(15, 0), (31, 1)])
async def test_not_taken_is_corrected_if_no_other_quote_can_be_the_loan(
    client, clock, day, threshold
):
    ids = [await create_quote(client)]
    await post_reports(client, ("A-2", "not_taken", "2024-01-15"))
    clock.today = date(2024, 1, day)
    ids.append(await create_quote(client, threshold))
    assert (await post_reports(client, ("A-2", "performing", "2024-01-15")))["corrected"] == 1
    assert await get_outcomes(client, ids) == ["performing", None]


async def test_resent_corrected_default_keeps_its_quote(client):
    ids = [await create_quote(client)]
    reports = ("A-2", "default", "2024-01-15"), ("A-2", "not_taken", "2024-01-15", None, True)
    for report in reports:
        await post_reports(client, report)
    ids.insert(0, await create_quote(client))
    assert await post_reports(client, *reports) == EMPTY_RECEIPT | {"repeated": 2}
    assert await get_outcomes(client, ids) == [None, "not_taken"]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("performing",), ("default",)], "default"),
        ([("default",), ("repaid", None, True)], "repaid"),
        ([("default",), ("repaid", None, True), ("default", None, True)], "default"),
        ([("repaid",), ("default", None, True), ("repaid", None, True, 2)], "repaid"),
    ],
)
async def test_state_is_independent_of_order_and_resends(client, events, expected):
    for permutation in permutations(events):
        for is_single_upload in (False, True):
            id = await create_quote(client)
            reports = [(id, name, "2024-01-15", *options) for name, *options in permutation]
            for upload in [reports] if is_single_upload else [[row] for row in reports]:
                await post_reports(client, *upload)
            state = await get_outcome_state(client, id)
            assert state[0] == expected
            for row in reports:
                await post_reports(client, row)
                assert await get_outcome_state(client, id) == state


async def test_conflict_error_names_the_required_correction(client, decision_id):
    await post_reports(client, (decision_id, "default", "2024-06-30"))
    [error] = (await post_reports(client, (decision_id, "repaid", "2024-06-30")))["errors"]
    assert error["message"].startswith(error["conflicts_with"])
    assert error["message"].endswith("set correction to true")
    await post_reports(client, (decision_id, "default", "2024-06-30", None, True))
    [error] = (await post_reports(client, (decision_id, "repaid", "2024-06-30", None, True)))[
        "errors"
    ]
    assert error["message"].endswith("correction_number to 2")


async def test_implicit_correction_by_an_older_replica_is_preserved(client, decision_id, ledger):
    reports = (decision_id, "default", "2024-06-30"), (decision_id, "performing", "2024-06-30")
    await post_reports(client, reports[0])
    with ledger.transaction() as database:  # The writes of 0.2.0 for reports[1].
        database.execute("UPDATE counters SET value = value + 1 WHERE name = 'revision'")
        database.execute(
            """INSERT INTO outcome_history SELECT decision, revision + 1, 'performing', date,
            caller, recorded_at FROM outcome_history"""
        )
        database.execute("UPDATE outcomes SET outcome = 'performing'")
    assert await post_reports(client, *reports) == EMPTY_RECEIPT | {"repeated": 2}
    await post_reports(client, (decision_id, "repaid", "2024-12-31"))
    assert await get_outcome_state(client, decision_id) == ("repaid", "2024-12-31", 3)
    await post_reports(client, (*reports[0], None, True))
    assert await get_outcome_state(client, decision_id) == ("default", "2024-06-30", 4)


@pytest.mark.parametrize("order", list(permutations(range(3))))
async def test_requote_does_not_receive_outcomes_of_booked_loan(client, clock, order):
    ids = [await create_quote(client)]
    clock.today = date(2024, 6, 1)
    ids.append(await create_quote(client))
    clock.today = date(2024, 9, 1)
    events = ("performing", "2024-05-31"), ("not_taken", "2024-07-01"), ("default", "2024-08-01")
    reports = [("A-2", *events[index]) for index in order]
    for error in (await post_reports(client, reports[0]))["errors"]:
        assert (error["code"], error["decision_ids"]) == ("unknown_id", ids)
    assert (await post_reports(client, *reports))["errors"] == []
    assert await get_outcomes(client, ids) == ["default", "not_taken"]


async def test_ambiguous_report_lists_the_decision_ids(client):
    ids = [await create_quote(client, threshold) for threshold in (1, 0, 1)]
    [error] = (await post_reports(client, ("A-2", "default", "2024-01-15")))["errors"]
    assert error["message"].endswith(f"{ids[0]}, {ids[2]}")
    assert await get_outcomes(client, ids) == [None] * 3


async def test_booked_loan_stays_booked(client, decision_id):
    await post_reports(
        client, (decision_id, "performing", "2024-03-31"), ("A-1", "not_taken", "2024-06-30")
    )
    assert await get_outcome_state(client, decision_id) == ("performing", "2024-03-31", 2)


async def test_invalid_reports_are_listed_and_the_rest_stored(client, decision_id):
    unknown = [(f"B-{number}", "default", "2024-06-01") for number in range(600)]
    dated = [(decision_id, "default", day) for day in ("2023-06-01", "2062-06-01", "2024-06-01")]
    receipt = await post_reports(client, *unknown, *dated)
    causes = ["unknown_id"] * 600 + ["before_decision", "in_future"]
    assert [(error["index"], error["code"]) for error in receipt["errors"]] == list(
        enumerate(causes)
    )
    assert await get_outcome_state(client, decision_id) == ("default", "2024-06-01", 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("outcome", "late"),
        ("date", "01/06/2024"),
        ("date", 0),
        ("date", "2024-02-30"),
        ("id", "\0"),
    ],
)
async def test_malformed_report_error_names_field(client, key, value):
    body = {"id": "A-1", "outcome": "default", "date": "2024-06-01", key: value}
    response = await client.post("/v1/outcomes", json={"outcomes": [body]})
    assert response.status_code == 422
    assert [error["field"] for error in response.json()["errors"]] == [f"outcomes.0.{key}"]


async def test_invalid_applications_are_counted_without_values(client, ledger):
    blank, boat = APPLICATION | {"income": None}, APPLICATION | {"home": "boat", "Jane Doe": 1}
    rows = [APPLICATION] * 185 + [blank] * 12 + [APPLICATION | {"home": "boat"}] * 2
    batch = {"applications": [build_request(features=features) for features in rows]}
    await client.post("/v1/decisions/batch", json=batch)
    await client.post("/v1/decisions", json=build_request(features=boat))
    response = await client.get("/v1/monitoring", params={"period": "quarter"})
    [period] = response.json()["versions"][0]["periods"]
    assert (period["period"], period["applications"], period["refused"]) == ("2024-Q1", 185, 15)
    income, home, *_ = period["drift"]["fields"]
    assert income["missing_rate"] == 0.06
    assert home["unknown_rate"] >= 0.01
    assert {"field": None, "cause": "unknown", "applications": 1} in period["drift"]["refusals"]
    assert ("missing", "income") in [(a["kind"], a["subject"]) for a in response.json()["alarms"]]
    assert set(read_column(ledger, "field", "refusals")) == {"", "home", "income"}
