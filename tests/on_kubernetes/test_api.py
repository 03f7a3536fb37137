"""Retries and watches, against a server of the test's own that answers as the API's documentation allows."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.kubernetes.api import Api
from distlab.runtimes.kubernetes.states import why_ended
from distlab.runtimes.kubernetes.watching import PodWatch


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((time.monotonic(), self.path, self.headers["Authorization"]))
        status, *lines = self.server.answers.pop(0) if self.server.answers else (403, {"message": "no more"})
        if status is None:
            return
        body = "".join(json.dumps(line) + "\n" for line in lines).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    def log_in(token):
        settings = {
            "current-context": "mine",
            "contexts": [{"name": "mine", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {"token": token}}],
        }
        (tmp_path / "config").write_text(json.dumps(settings))

    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, server.answers, server.log_in = [], [], log_in
        log_in("first")
        server.api = Api(Caller({"KUBECONFIG": f"{tmp_path}/absent:{tmp_path}/config"}, tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_busy_server_is_asked_again_no_sooner_than_it_says(server):
    server.answers += [(429, {}), (503, {}), (200, {"items": []})]
    assert server.api.call("GET", "pods") == {"items": []}
    (first, path, token), (second, *_), _ = server.requests
    assert second - first >= 1 and (path.rstrip("?"), token) == ("/api/v1/namespaces/team/pods", "Bearer first")


def test_a_creation_whose_answer_was_lost_is_not_an_error(server):
    server.answers += [(None,), (409, {"reason": "Conflict"}), (409, {"reason": "AlreadyExists"})]
    server.api.create("pods", {})
    assert len(server.requests) == 3


def test_retries_end(server):
    server.answers += [(500, {"message": "etcd is down"})] * 10
    with pytest.raises(LabError, match="etcd is down"):
        server.api.call("GET", "pods", patience_s=0.5)


def test_a_refused_token_is_read_again_once(server):
    server.log_in("second")
    server.answers += [(401, {}), (200, {}), (401, {}), (401, {})]
    server.api.call("GET", "pods")
    assert [token for *_, token in server.requests] == ["Bearer first", "Bearer second"]
    with pytest.raises(LabError, match="may have expired"):
        server.api.call("GET", "pods")


@pytest.mark.parametrize("too_old", [(410, {}), (200, {"type": "ERROR", "object": {"code": 410}})])
def test_a_watch_that_is_too_old_lists_again_and_misses_no_deletion(server, too_old):
    def listing(version, *names):
        return 200, {"metadata": {"resourceVersion": version}, "items": [{"metadata": {"name": x}} for x in names]}

    server.answers += [listing("7", "a", "b", "c"), too_old, listing("9", "b", "c")]
    server.answers.append((200, {"type": "DELETED", "object": {"metadata": {"name": "b"}}}))
    watch = PodWatch(server.api, "run=1", lambda: None)
    watch.start()
    watch.wait(lambda: False, 60)
    assert watch.gone == {"a", "b"} and str(watch.failure) == "no more"
    assert "resourceVersion=9" in server.requests[3][1]


@pytest.mark.parametrize(
    ("text", "words"), [(None, "there is no kubeconfig"), ("a: [", "cannot use"), ("", "cannot use")]
)
def test_a_kubeconfig_that_cannot_be_used(tmp_path, text, words):
    text is None or (tmp_path / "config").write_text(text)
    with pytest.raises(LabError, match=words):
        Api(Caller({"KUBECONFIG": "config"}, tmp_path))


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ({"phase": "Failed", "reason": "Evicted", "message": "low on ephemeral-storage"}, "evicted (low on"),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]},
            "Preempt",
        ),
        ({"containerStatuses": [{"name": "node", "state": {"terminated": {"reason": "OOMKilled"}}}]}, "out of memory"),
        ({"phase": "Failed", "reason": "DeadlineExceeded"}, "deadline"),
        ({"phase": "Failed", "reason": "OutOfcpu"}, "OutOfcpu"),
    ],
)
def test_ends_that_the_tests_cluster_does_not_cause(status, words):
    assert words in why_ended({"metadata": {}, "status": status})


def test_a_scout_ends_with_its_stream_though_its_answer_is_never_read():
    program = (
        "from distlab.runtimes.kubernetes import scout; scout.main(['-c', 'print(300_000 * chr(9))'], '127.0.0.1')"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as scout:
        assert scout.stdout.read(4)
        scout.stdin.close()
        assert scout.wait(60) == 0
