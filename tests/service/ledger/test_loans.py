from datetime import date

from pdscore.service import read_ledger_table
from tests.service.ledger.helpers import build_varied_requests


def test_table_has_the_inputs_that_the_service_received(store, ledger, decide, post):
    requests = build_varied_requests(30)
    ids = [response["id"] for response in decide(requests)]
    outcomes = [{"id": id, "outcome": "performing", "date": "2024-04-15"} for id in ids]
    post("/v1/outcomes", {"outcomes": outcomes}, date(2024, 5, 1)).raise_for_status()
    frame = read_ledger_table(store, ledger.location.url).frame
    assert frame["decision_id"].to_list() == ids
    assert frame.select("outcome", "months").unique().rows() == [("performing", 3)]
    for field in store.load().model.fields:
        expected = [str(field.encode(request["features"][field.name])) for request in requests]
        assert [str(field.encode(value)) for value in frame[field.name]] == expected
