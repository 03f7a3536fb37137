"""What the monitor and the peers share: the DHT, and the signed records that they keep in it."""

import threading

import hivemind
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.schema import BytesWithPublicKey, SchemaValidator
from hivemind.utils import get_dht_time
from pydantic.v1 import BaseModel, confloat, conint

PREFIX = "demo"
METRICS_KEY, STOP_KEY = f"{PREFIX}_metrics", f"{PREFIX}_stop"


class Record(BaseModel):
    """One peer's part in one step. `loss` is the sum over its mini-steps."""

    step: conint(ge=0, strict=True) = 0
    # One NaN would poison the swarm's total.
    loss: confloat(strict=True, allow_inf_nan=False) = 0.0
    samples_per_second: confloat(ge=0, strict=True) = 0.0
    samples_accumulated: conint(ge=0, strict=True) = 0
    mini_steps: conint(ge=0, strict=True) = 0


class Schema(BaseModel):
    metrics: dict[BytesWithPublicKey, Record]


def start_dht(initial_peers=()):
    return hivemind.DHT(
        list(initial_peers),
        # The default is 127.0.0.1, which no other machine can reach.
        host_maddrs=["/ip4/0.0.0.0/tcp/0"],
        record_validators=[SchemaValidator(Schema, prefix=PREFIX), RSASignatureValidator()],
        nat_port_map=False,
        wait_timeout=15,
        startup_timeout=60,
        start=True,
    )


def read_records(dht):
    """The latest record of each peer, less those that have expired."""
    found = dht.get(METRICS_KEY, latest=True)
    return [Record.parse_obj(entry.value) for entry in found.value.values()] if found else []


class Publisher:
    """Keeps this peer's latest record in the DHT. It expires only when the peer is gone."""

    def __init__(self, dht, lifetime_s):
        self._dht, self._lifetime_s = dht, lifetime_s
        self._public_key = RSASignatureValidator().local_public_key
        self._lock, self._closed = threading.RLock(), threading.Event()
        self.publish(Record())
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def publish(self, record):
        with self._lock:
            self._record = record
            expiry = get_dht_time() + self._lifetime_s
            self._dht.store(METRICS_KEY, record.dict(), expiry, subkey=self._public_key)

    def _renew(self):
        while not self._closed.wait(self._lifetime_s / 5):
            with self._lock:
                self.publish(self._record)

    def close(self):
        self._closed.set()
        self._renewer.join()
