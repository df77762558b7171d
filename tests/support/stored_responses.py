"""Gateways that share a store of responses, and a client that follows one response across them."""

import json
import signal

import httpx

from tests.support.postgres import query
from tests.support.processes import wait_for

_LONG_AGO = 60


class Follower:
    """Resumes from the last event's id, as an EventSource does."""

    def __init__(self, response_id):
        self.id = response_id
        self.events = []
        self.error = None
        self._lines = iter(())

    @classmethod
    def create(cls, gateway, **options):
        """Stays on the connection that creates the response."""
        body = {"input": "hi", "background": True, "stream": True, **options}
        follower = cls(None)._send(gateway, "POST", "/v1/responses", json=body).read("response.created")
        follower.id = follower.events[0]["response"]["id"]
        return follower

    def connect(self, gateway):
        headers = {"Last-Event-ID": str(len(self.events) - 1)}
        return self._send(gateway, "GET", f"/v1/responses/{self.id}?stream=true", headers=headers)

    def read(self, until=None):
        """Up to an event of this type or with a delta that ends so, or else to the end of the connection."""
        try:
            for line in self._lines:
                if line.startswith("id: "):
                    assert int(line[4:]) == len(self.events)
                elif line.startswith("data: "):
                    if (event := json.loads(line[6:]))["type"] == "error":
                        self.error = event
                        continue
                    assert event["sequence_number"] == len(self.events)
                    self.events.append(event)
                    if until and (event["type"] == until or event.get("delta", "").endswith(until)):
                        return self
        except httpx.TransportError:
            pass
        assert until is None, (self.events[-1:], self.error)
        return self

    @property
    def response(self):
        return self.events[-1]["response"]

    @property
    def text(self):
        return "".join(event.get("delta", "") for event in self.events)

    def _send(self, gateway, method, path, **request):
        response = gateway.http.send(gateway.http.build_request(method, path, **request), stream=True)
        assert response.status_code == 200, response.read()
        self._lines, self.error = response.iter_lines(), None
        return self


class Gateways:
    """Real gateways on one data folder, or on one PostgreSQL database, and one key for all of them."""

    def __init__(self, launch, database, key):
        self.database = database
        self._launch, self._key = launch, key

    def start(self, *workers, **options):
        before = self._leases()
        addresses = [worker.address for worker in workers]
        gateway = self._launch.gateway(worker=addresses, database=self.database, **options).using(self._key)
        self._launch.callback(gateway.http.close)
        gateway.wait_whole(workers=len(workers))
        if self.database:
            (gateway.lease,) = wait_for(lambda: self._leases() - before, "its lease")
            # Spares the tests the time for which a new gateway judges no other.
            query(self.database, "UPDATE gateways SET since = since - %s", _LONG_AGO)
        return gateway

    def kill(self, gateway):
        gateway.process.signal(signal.SIGKILL)
        gateway.process.wait()
        if self.database:
            others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state <> 'idle'"
            wait_for(lambda: len(query(self.database, others)) == 1, "its last renewal to end")
            expire = "UPDATE gateways SET renewed = renewed - %s WHERE id = %s"
            query(self.database, expire, _LONG_AGO, gateway.lease)

    def usage(self):
        """Requests, prompt tokens and reply tokens."""
        listing = self._launch.keys("list", database=self.database)
        return tuple(map(int, listing.splitlines()[-1].split()[-3:]))

    def stop(self, *gateways):
        for gateway in gateways:
            gateway.process.signal(signal.SIGTERM)
        for gateway in gateways:
            assert gateway.process.wait() == 0
            assert "Traceback" not in gateway.process.log

    def _leases(self):
        has_table = self.database and query(self.database, "SELECT to_regclass('gateways')")[0][0]
        return {name for (name,) in query(self.database, "SELECT id FROM gateways")} if has_table else set()


def gateways_with_key(launch, database, **limits):
    return Gateways(launch, database, launch.keys("create", "user", admin=True, database=database, **limits))
