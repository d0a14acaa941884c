"""Clients that send decision requests to a real server in a loop and record the responses."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.service.ledger.helpers import build_request, read_column
from tests.serving import TIMEOUT_SECONDS, wait_until


class Load:
    def __init__(self, headers=None):
        self.decisions = []
        """The decisions from all 200 responses."""
        self.statuses = Counter()
        self.failed_numbers = []
        """The numbers of requests that got no 200."""
        self._headers = headers
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def send(self, client, number):
        """Send request `number`. Even numbers have an idempotency key; every fifth is a batch."""
        headers = {} if number % 2 else {"Idempotency-Key": f"key-{number}"}
        path, body = "/v1/decisions", build_request(f"A-{number}")
        if is_batch := number % 5 == 0:
            path += "/batch"
            body = {"applications": [build_request(f"A-{number}-{row}") for row in range(3)]}
        try:
            response = client.post(path, json=body, headers=headers)
        except httpx.TransportError:
            response = None
        with self._lock:
            self.statuses[response and response.status_code] += 1
            if response and response.status_code == 200:
                self.decisions += response.json()["results"] if is_batch else [response.json()]
            else:
                self.failed_numbers.append(number)

    def create_client(self, url):
        options = {"timeout": TIMEOUT_SECONDS, "trust_env": False, "verify": False}
        return httpx.Client(base_url=url, headers=self._headers, **options)

    @contextmanager
    def run_clients(self, *urls):
        stop_event = threading.Event()

        def run_client(url):
            with self.create_client(url) as client:
                while not stop_event.is_set():
                    self.send(client, next(self._numbers))

        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(run_client, urls[index % len(urls)]) for index in range(8)]
            try:
                yield
            finally:
                stop_event.set()
        for future in futures:
            future.result()

    def wait_for_responses(self, count, status=200):
        """Wait until `count` more responses have `status`."""
        target_count = self.statuses[status] + count
        wait_until(lambda: self.statuses[status] >= target_count)

    def resend_failed(self, url):
        """Resend each failed request that has an idempotency key."""
        keyed = [number for number in self.failed_numbers if number % 2 == 0]
        self.failed_numbers = []
        with self.create_client(url) as client:
            for number in keyed:
                self.send(client, number)
        assert not self.failed_numbers

    def assert_stored(self, ledger):
        """Assert that `ledger` has every returned decision, and one decision per application."""
        assert {response["id"] for response in self.decisions} <= set(read_column(ledger))
        assert set(Counter(read_column(ledger, "application_id")).values()) == {1}
