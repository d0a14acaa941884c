import json
import random
import shutil
from datetime import date

import pytest

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve
from pdscore.scoring.outcomes import Report, Reports
from pdscore.service.ledger import outcomes
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.service.ledger.helpers import build_request, build_varied_requests, read_column


def build_single_field_artifact(name):
    field = NumberField(name=name, training_range=(0, 9))
    curve = Curve(field=name, knots=(0, 9), values=(0, 1))
    return build_artifact(build_small_model(fields=(field,), curves=(curve,), pairs=(), bands=()))


def test_replay_uses_original_versions_and_detects_changes(run, decide, store, ledger):
    responses = decide(build_varied_requests(1100))
    store.promote(store.save(build_artifact(build_small_model(baseline=-2.5))).number)
    decide(build_varied_requests(10), date(2024, 2, 1))
    assert run("replay", "--json")["same"] == 1110
    assert run("replay", "--json", "--since", "2024-02-01")["decisions"] == 10

    responses[0]["score"]["pd"] *= 1.000001
    changes = [("answer", json.dumps(responses[0])), ("request", "{"), ("pd", 0.5)]
    with ledger.transaction() as database:
        for (name, value), response in zip(changes, responses, strict=False):
            database.execute(
                f"UPDATE decisions SET {name} = ? WHERE id = ?", [value, response["id"]]
            )
    differences = run("replay", "--json", exit_code=1)["differences"]
    assert {difference["application_id"]: difference["parts"] for difference in differences} == {
        "A-0": ["score.pd"],
        "A-1": ["the stored request is damaged"],
        "A-2": ["ledger.pd"],
    }
    assert responses[0]["id"] in run("replay", exit_code=1)


def test_replay_rejects_version_with_different_hash(run, decide, store):
    decide(build_varied_requests(3))
    shutil.rmtree(store.path)
    store.save(build_artifact(build_small_model(baseline=-2.5)))
    assert "Not replayed: 3. Version 1" in run("replay", exit_code=1)


def test_challenger_metrics_match_its_live_decisions(run, decide, store):
    recorded = decide(build_varied_requests(300))
    store.save(build_artifact(build_small_model(baseline=-2.5)))
    result = run("replay", "--version", 2, "--json", "--limit", 300)
    assert "Newly declined" in run("replay", "--version", 2)
    store.promote(2)
    challenger = decide(build_varied_requests(300))

    def approximate_total_cost(responses):
        decisions = [response["decision"] for response in responses]
        return pytest.approx(sum(row[f"expected_cost_{row['action']}"] or 0 for row in decisions))

    actions = [
        [response["decision"]["action"] for response in side] for side in (recorded, challenger)
    ]
    changed = [f"A-{n}" for n in range(300) if actions[0][n] != actions[1][n]]
    assert [change["application_id"] for change in result["changes"]] == changed
    assert (result["newly_approved"], result["newly_declined"]) == (0, len(changed))
    assert result["challenger"]["approval_rate"] == actions[1].count("approve") / 300
    assert result["recorded"]["expected_cost_by_recorded_pd"] == approximate_total_cost(recorded)
    assert result["challenger"]["expected_cost_by_challenger_pd"] == approximate_total_cost(
        challenger
    )


def test_challenger_reports_missing_field(run, decide, store):
    decide(build_varied_requests(3))
    store.save(build_single_field_artifact("age"))
    assert run("replay", "--version", 2, "--json", exit_code=1)["not_compared"] == {
        "age is absent": 3
    }


def test_challenger_with_new_field_is_compared_once_sent(run, decide, store):
    store.save(build_single_field_artifact("age"))
    decide(build_varied_requests(2))
    assert "Nothing could be compared" in run("replay", "--version", 2, exit_code=1)
    store.start_canary(2, 0)
    decide([build_request(features=APPLICATION | {"age": age}) for age in (0, 9, "old")])
    result = run("replay", "--version", 2, "--json")
    assert (result["compared"], result["lacking_fields"]) == (2, {"local": 2})
    assert result["not_compared"] == {"age is absent": 2, "age must be a finite number": 1}

    store.start_canary(2, 0.5)
    responses = decide([build_request(f"B-{n}", APPLICATION | {"age": n % 9}) for n in range(40)])
    assert {response["model"]["version"] for response in responses} == {1, 2}
    assert run("replay", "--json")["same"] == 45


def test_outcomes_for_shared_id_require_caller(run, decide, ledger, tmp_path):
    decide([build_request("1001")], caller="web")
    decide([build_request("1001")], caller="broker")
    (path := tmp_path / "outcomes.csv").write_text("id,outcome,date\n1001,default,2024-06-30\n")
    assert "several callers" in run("outcomes", path, exit_code=1)
    assert run("outcomes", path, "--caller", "web", "--json")["recorded"] == 1
    assert read_column(ledger, "caller", "decisions JOIN outcomes ON decision = number") == ["web"]
    path.write_text(
        "id,outcome,date,via\n1001,default,2024-06-30,web\n1001,repaid,2024-06-30,broker"
    )
    receipt = run("outcomes", path, "--caller-column", "via", "--json")
    assert (receipt["repeated"], receipt["recorded"], receipt["corrected"]) == (1, 1, 0)


def test_outcomes_use_caller_column(run, decide, ledger, tmp_path):
    decide([build_request("1001"), build_request("1002")], caller="web")
    (path := tmp_path / "outcomes.csv").write_text(
        "id,outcome,date,Caller\n1001,default,2024-06-30,broker\n1002,repaid,2024-06-30,\n"
    )
    assert "line 2, id 1001: no decision of this caller" in run("outcomes", path, exit_code=1)
    assert read_column(ledger, "outcome", "outcomes") == ["repaid"]


@pytest.mark.parametrize(
    "text",
    [
        "id,outcome,date\n007,default,2024-06-30\nA-2,not_taken,2024-02-01\n",
        "Servicing export\n\nDate;Application ID;OUTCOME\n30.06.2024;007;Defaulted\n\n"
        "01.02.2024; A-2 ;Not taken\n",
    ],
)
def test_outcomes_accept_csv_dialects(run, decide, ledger, tmp_path, text):
    decide([build_request("007"), build_request("A-2")])
    (path := tmp_path / "outcomes.csv").write_text(text)
    assert run("outcomes", path, "--json")["recorded"] == 2
    assert run("outcomes", path, "--json")["repeated"] == 2
    stored = sorted(read_column(ledger, "outcome || ' ' || date", "outcomes"))
    assert stored == ["default 2024-06-30", "not_taken 2024-02-01"]


def test_outcomes_report_unknown_id_and_reject_invalid_cell(run, decide, tmp_path):
    decide([build_request("A-1")])
    path, valid_text = tmp_path / "outcomes.csv", "loan,outcome,date\nA-1,repaid,2024-06-30\n"
    path.write_text(valid_text + "A-1,late,2024-07-31\n")
    with pytest.raises(DataError, match=r'Line 3, column outcome: "late" is not an outcome'):
        run("outcomes", path, "--id", "loan")
    path.write_text(valid_text + "A-9,repaid,2024-07-31\n")
    output = run("outcomes", path, "--id", "loan", exit_code=1)
    assert "Recorded: 1." in output
    assert "line 3, id A-9: no decision" in output


def test_resent_files_do_not_undo_a_correction(run, decide, ledger, tmp_path):
    decide([build_request("A-1")])
    path, header = tmp_path / "outcomes.csv", "id,date,outcome,Correction,Correction number\n"
    rows = ["performing,,", "default,no,", "repaid,TRUE,", "default,yes,", "not_taken,1,2"]
    for count, row in enumerate(rows, 1):
        for resent_row in (row, *rows[:count]):
            path.write_text(f"{header}A-1,2024-06-30,{resent_row}\n")
            run("outcomes", path)
            assert read_column(ledger, "outcome", "outcomes") == [row.split(",")[0]]
    path.write_text(f"{header}A-1,2024-06-30,repaid,maybe,\n")
    with pytest.raises(DataError, match='"maybe" is not a valid correction'):
        run("outcomes", path)
    run("purge", "--application-id", "A-1")
    assert read_column(ledger, "decision", "outcome_corrections") == []


def test_outcomes_accept_any_row_order_across_chunks(run, decide, ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "_REPORTS_PER_COMMIT", 4)
    names = [f"A-{n}" for n in random.Random(0).sample(range(100), 15)]
    ids = [response["id"] for response in decide([build_request(name) for name in names])]
    unknown = "nobody,repaid,2024-06-30"
    first = [f"{id},default,2024-06-30" for id in ids] + [unknown]
    corrections = [f"{name},performing,2024-06-30,true" for name in names[::2]]
    for rows in (first, corrections):
        random.Random(1).shuffle(rows)
    (path := tmp_path / "outcomes.csv").write_text(
        "\n".join(["id,outcome,date,correction", *(f"{row}," for row in first), *corrections])
    )
    receipt = run("outcomes", path, "--json", exit_code=1)
    assert (receipt["recorded"], receipt["corrected"], receipt["repeated"]) == (15, 8, 0)
    assert [error["index"] for error in receipt["errors"]] == [first.index(unknown)]
    stored = read_column(ledger, "outcome", "outcomes ORDER BY decision")
    assert stored == [("performing", "default")[n % 2] for n in range(15)]
    assert run("outcomes", path, "--json", exit_code=1)["repeated"] == 23


def test_decision_purged_during_upload_gets_no_outcome(run, decide, ledger, monkeypatch):
    monkeypatch.setattr(outcomes, "_REPORTS_PER_COMMIT", 2)
    names = [f"A-{n}" for n in range(6)]
    decide([build_request(name) for name in names])
    store_chunk, purged = outcomes._store_chunk, []

    def store_chunk_then_purge(*arguments):
        stored = store_chunk(*arguments)
        purged[:] = purged or [run("purge", "--application-id", "A-5")]
        return stored

    monkeypatch.setattr(outcomes, "_store_chunk", store_chunk_then_purge)
    reports = [Report(name, "repaid", date(2024, 6, 30)) for name in names]
    receipt = outcomes.record_outcomes(ledger, "servicing", Reports.from_rows(reports))
    assert [(error["index"], error["code"]) for error in receipt["errors"]] == [(5, "unknown_id")]
    assert receipt["recorded"] == len(read_column(ledger, "outcome", "outcomes")) == 5
