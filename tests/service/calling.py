"""Helpers that build requests and parse error responses."""

import json

JSON = {"Content-Type": "application/json"}
ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}


def to_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def get_errors(response, status=422):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    return {(error["field"], error["code"]) for error in response.json()["errors"]}


def insert_literal(document, literal):
    """Serialize `document` as JSON, replacing the string "@" with `literal`."""
    return json.dumps(document).replace('"@"', literal).encode()
