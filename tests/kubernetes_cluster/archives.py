"""Writes an image of the Docker engine as an archive that containerd can run."""

import hashlib
import io
import json
import tarfile

from kubernetes_cluster.commands import run


def save_image(tag, path):
    """Where debootstrap ran in a container, /proc is a link. Docker covers it with a folder, and so does this."""
    run("docker", "save", "--output", path, tag)
    with tarfile.open(path) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))
    layer = _layer_with_folder("proc")
    config["rootfs"]["diff_ids"].append(f"sha256:{hashlib.sha256(layer).hexdigest()}")
    config.setdefault("history", []).append({"comment": "/proc"})
    manifest |= {"Config": "config.json", "Layers": [*manifest["Layers"], "proc.tar"]}
    # Of two members with one name the later counts. A newer engine's index would hide the manifest, so it is voided.
    files = {"proc.tar": layer, "config.json": _encoded(config), "manifest.json": _encoded([manifest])}
    with tarfile.open(path, "a") as archive:
        for name, content in {**files, "oci-layout": _encoded({"imageLayoutVersion": ""})}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _encoded(value):
    return json.dumps(value).encode()


def _layer_with_folder(name):
    folder = tarfile.TarInfo(name)
    folder.type, folder.mode = tarfile.DIRTYPE, 0o555
    return folder.tobuf() + bytes(2 * tarfile.BLOCKSIZE)
