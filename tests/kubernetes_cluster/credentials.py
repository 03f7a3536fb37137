"""The cluster's one key, its administrator's token, and kubeconfig files."""

import base64
import json
import secrets

from kubernetes_cluster.commands import run


def make_credentials(folder, address):
    """One self-signed certificate is the authority, the API server's own, and what it shows to the kubelets."""
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "365"),
        *("-subj", "/CN=distlab-test", "-keyout", folder / "cluster.key", "-out", folder / "cluster.crt"),
        *("-addext", f"subjectAltName=IP:{address}", "-addext", "keyUsage=digitalSignature,keyCertSign"),
    )
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    authority = base64.b64encode((folder / "cluster.crt").read_bytes()).decode()
    server = {"server": f"https://{address}:6443", "certificate-authority-data": authority}
    write_kubeconfig(folder / "admin.kubeconfig", server, "default", token)


def server_of(kubeconfig):
    return json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]


def write_kubeconfig(path, server, namespace, token):
    name = "distlab-test"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        "clusters": [{"name": name, "cluster": server}],
        "users": [{"name": name, "user": {"token": token}}],
    }
    path.write_text(json.dumps(config, indent=2))
