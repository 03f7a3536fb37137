"""One namespace of the API server, as plain JSON. The official client supplies the address, TLS and credentials."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
from kubernetes import client, config

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.kubernetes.template import Json
from distlab.runtimes.parallel import WORKERS

ROLE_FILE = Path(__file__).with_name("role.yaml")
PATIENCE_S = 30.0
"""For how long a request is tried again."""
_FIRST_CONTACT_S, _WATCH_S = 5, 60
_GROUPS = {"jobs": "apis/batch/v1", "networkpolicies": "apis/networking.k8s.io/v1"}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TRANSIENT = (429, 500, 502, 503, 504)
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, OSError)

_log = logging.getLogger(__name__)


class Refused(LabError):
    """The server's answer to a request that it will not serve."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status, self.reason, self.said = status, "", body.decode(errors="replace").strip()[:300]
        with contextlib.suppress(ValueError, AttributeError):
            answer = json.loads(body)
            self.reason, self.said = answer.get("reason", ""), answer.get("message") or self.said
        self.is_for_rights = status == 403 and re.search(r"cannot \w+ resource", self.said) is not None
        self.is_for_quota = status == 403 and "exceeded quota" in self.said
        # Pod Security answers 403, and a webhook or an admission policy may give any of these.
        self.is_for_policy = status in (400, 403, 422) and not self.is_for_rights
        if status == 401:
            super().__init__("the cluster refused the credentials, which may have expired; log in again")
        elif self.is_for_rights:
            super().__init__(f"{self.said}; the rights that the lab needs are in {ROLE_FILE}")
        else:
            super().__init__(self.said or f"the API server answered {status}")


class Api:
    def __init__(self, caller: Caller) -> None:
        """Reads the current context, and does not contact the cluster."""
        listed = filter(None, (caller.variables.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep))
        paths = [caller.path(each) for each in listed]
        self._files = os.pathsep.join(str(path) for path in paths if path.is_file())
        if not (self._files or "KUBERNETES_SERVICE_HOST" in caller.variables):
            raise LabError(f"there is no kubeconfig at {' or '.join(map(str, paths))}; set KUBECONFIG")
        with self._reading_settings():
            if self._files:
                current = config.list_kube_config_contexts(self._files)[1]
                self.context, self.namespace = current["name"], current["context"].get("namespace") or "default"
            else:
                self.context, self.namespace = "in-cluster", _OWN_NAMESPACE.read_text().strip()
        self._has_answered = False
        self._log_in()

    @contextlib.contextmanager
    def _reading_settings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged file raises whatever the client stumbles over.
            where = self._files or "this pod's service account"
            raise LabError(f"cannot use {where}: {' '.join(str(error).split())[:300]}") from None

    def _log_in(self) -> None:
        settings = client.Configuration()
        with self._reading_settings():
            if self._files:
                config.load_kube_config(self._files, self.context, settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
            settings.connection_pool_maxsize = 4 * WORKERS
            self.settings, self._pool = settings, client.rest.RESTClientObject(settings).pool_manager

    def credentials(self) -> dict[str, str]:
        """As headers. The client renews a token that is about to expire."""
        with self._reading_settings():
            return {each["key"]: each["value"] for each in self.settings.auth_settings().values() if each["value"]}

    def url(self, path: str, **query: Any) -> str:
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        return f"{self.settings.host.rstrip('/')}/{group}/namespaces/{self.namespace}/{path}?{urlencode(query, True)}"

    def create(self, kind: str, body: Json, **query: Any) -> None:
        try:
            self.call("POST", kind, body, **query)
        except Refused as error:
            # Names are random, so it is that of an earlier try whose answer was lost.
            if error.reason != "AlreadyExists":
                raise

    def call(
        self, method: str, path: str, body: Json | None = None, patience_s: float = PATIENCE_S, **query: Any
    ) -> Json:
        return dict(json.loads(self._request(method, self.url(path, **query), body, patience_s).data))

    def changes(self, kind: str, version: str, **query: Any) -> Iterator[tuple[str, Json]]:
        """What happens after a listing of that version, for a while. Then, or after any error, list again."""
        url = self.url(kind, watch="true", resourceVersion=version, timeoutSeconds=_WATCH_S, **query)
        try:
            response = self._request("GET", url, None, PATIENCE_S, is_a_watch=True)
        except Refused as error:
            if error.status == 410:
                return
            raise
        with contextlib.closing(response), contextlib.suppress(*_NETWORK_ERRORS, ValueError):
            for event in map(json.loads, response):
                if event["type"] == "ERROR":
                    return
                yield event["type"], event["object"]

    def _request(self, method: str, url: str, body: Json | None, patience_s: float, is_a_watch: bool = False) -> Any:
        # A server that has never answered is more likely a wrong context than a passing fault.
        patience_s = patience_s if self._has_answered else min(patience_s, _FIRST_CONTACT_S)
        deadline, pause_s, has_logged_in_again = time.monotonic() + patience_s, 0.1, False
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        timeout = urllib3.Timeout(connect=min(10, patience_s), read=patience_s + _WATCH_S * is_a_watch)
        while True:
            headers = {"Accept": "application/json", "Content-Type": content, "User-Agent": "distlab"}
            wait_s = pause_s = min(2 * pause_s, 4)
            try:
                response = self._pool.request(
                    method,
                    url,
                    body=None if body is None else json.dumps(body),
                    headers=headers | self.credentials(),
                    timeout=timeout,
                    retries=False,
                    preload_content=not is_a_watch,
                )
                self._has_answered = True
                if response.status < 300:
                    return response
                failure: LabError = (refusal := Refused(response.status, response.data))
            except _NETWORK_ERRORS as error:
                failure = LabError(f"the API server at {self.settings.host} does not answer: {_gist(error)}")
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise failure from None
            else:
                if refusal.status == 401 and not has_logged_in_again:
                    has_logged_in_again = True
                    self._log_in()
                    continue
                # Pods that are made at once meet in the count of a quota.
                if refusal.status not in _TRANSIENT and refusal.reason != "Conflict":
                    raise refusal
                asked = response.headers.get("Retry-After", "")
                wait_s = int(asked) if asked.isdecimal() else wait_s
            _log.debug("%s %s: %s", method, url, failure)
            if time.monotonic() + wait_s > deadline:
                raise failure
            time.sleep(wait_s)

    def close(self) -> None:
        self._pool.clear()


def _gist(error: BaseException) -> str:
    while cause := error.__cause__:
        error = cause
    return str(error) or type(error).__name__
