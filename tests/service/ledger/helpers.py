from pdscore.service.ledger import Entry, generate_ids
from tests.models import APPLICATION, generate_applications

COSTS = {"cost_false_negative": 10_000, "cost_false_positive": 500}
PRICINGS = [COSTS, {"exposure": 9000, "lgd": 0.6, "profit": 300}, {"threshold": 0.04}]
STORED_RESPONSE = '{"score":{},"decision":{}}'


def build_entries(count=1, caller="web", application_id=None):
    return [
        Entry(id, caller, application_id, 1, "0" * 64, 0.03, 1, "{}", STORED_RESPONSE, bytes(40))
        for id in generate_ids(count)
    ]


def build_request(application_id=None, features=APPLICATION, pricing=COSTS, **overrides):
    return {"application_id": application_id, "features": features, "pricing": pricing, **overrides}


def build_varied_requests(count):
    return [
        build_request(f"A-{n}", features, PRICINGS[n % 3], explain=n % 5 == 0)
        for n, features in enumerate(generate_applications(count))
    ]


def read_column(ledger, name="id", table="decisions"):
    with ledger.transaction("read") as database:
        return [value for (value,) in database.execute(f"SELECT {name} FROM {table}")]


def post_keyed_decision(client, key):
    """Use `key` as both the application id and the idempotency key. `client` may be async."""
    return client.post("/v1/decisions", json=build_request(key), headers={"Idempotency-Key": key})
