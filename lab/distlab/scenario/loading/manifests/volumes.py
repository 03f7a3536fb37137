"""Volumes as the lab's shared and private folders, mounted files and the size of /dev/shm."""

from __future__ import annotations

import os
import posixpath

from distlab.base.paths import is_within
from distlab.scenario.loading.folders import is_system
from distlab.scenario.loading.manifests.code_paths import CodePaths
from distlab.scenario.loading.manifests.drafts import PodTemplate
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.loading.manifests.secrets import contents_of
from distlab.scenario.model.pods import DEFAULT_SHARED_MEMORY_BYTES, Content
from distlab.scenario.model.problems import unknown

_SHARED_MEMORY = "/dev/shm"
_OF_FILES = ("configMap", "secret", "projected", "downwardAPI")
_PRIVATE = ("emptyDir", "ephemeral", "hostPath")
_SHARED = ("persistentVolumeClaim", "nfs", "csi", "cephfs", "glusterfs", "azureFile")


def _volume_of(template: PodTemplate, mount: Entry) -> tuple[str, Entry]:
    """Its kind and its settings. One that names no kind is an emptyDir."""
    if (name := mount["name"].required().text()) not in template.volumes:
        mount["name"].refuse(unknown("volume", name, template.volumes))
    volume = template.volumes[name]
    volume.other_fields(" ".join(("name", *_OF_FILES, *_PRIVATE, *_SHARED)))
    kind = next((key for key, _ in volume.items() if key != "name"), "emptyDir")
    return kind, volume[kind]


def shared_memory_bytes(template: PodTemplate) -> int | None:
    """None if only the machine limits it."""
    for mount in template.main.mounts:
        if mount["mountPath"].path() == _SHARED_MEMORY:
            kind, settings = _volume_of(template, mount)
            limits = [settings["sizeLimit"].quantity()] if kind == "emptyDir" else []
            if kind == "emptyDir" and settings["medium"].text() == "Memory":
                limits.append(template.main.resources["limits"]["memory"].quantity())
            return min(filter(None, limits), default=None)
    return None if template.spec["hostIPC"].is_on() else DEFAULT_SHARED_MEMORY_BYTES


class Volumes:
    """Every node gets the volumes of all the pods."""

    def __init__(self, manifest: Manifest, templates: list[PodTemplate], pods: int) -> None:
        self._manifest, self._pods = manifest, pods
        self.files: dict[str, Content] = {}
        self.shared: list[str] = []
        self.private: list[str] = []
        self.empty_folders: list[str] = []
        self._disks: list[tuple[Entry, str, Entry]] = []
        self.paths: list[str] = []
        """Where any volume is mounted."""
        for template in templates:
            for mount in (each for one in (template.main, *template.init_containers) for each in one.mounts):
                manifest.note_other_fields(mount, "name mountPath subPath readOnly mountPropagation")
                kind, settings = _volume_of(template, mount)
                self.paths.append(path := mount["mountPath"].path())
                if kind in _OF_FILES:
                    self._add_files(mount, self._contents(kind, settings, path))
                elif path != _SHARED_MEMORY:
                    self._disks.append((mount, kind, settings))

    def _contents(self, kind: str, settings: Entry, path: str) -> dict[str, Content]:
        if kind == "projected":
            sources = (pair for source in settings["sources"] for pair in source.items())
            return {key: each for pair in sources for key, each in self._contents(*pair, path).items()}
        if kind not in ("configMap", "secret"):
            self._manifest.note_gap(settings, f"the files of `{kind}` at {path} are not imitated", path)
            return {}
        holder, name = kind[0].upper() + kind[1:], (settings["secretName"] or settings["name"]).required().text()
        if (contents := contents_of(self._manifest, holder, name)) is None:
            if not settings["optional"].is_on():
                self._manifest.note_gap(
                    settings, f"the {holder} {name} is not in the manifest, so {path} is missing", path
                )
            return {}
        chosen = {each["path"].required().text(): each["key"].text() for each in settings["items"]}
        return {file: contents[key] for file, key in chosen.items() if key in contents} if chosen else contents

    def _add_files(self, mount: Entry, contents: dict[str, Content]) -> None:
        part = posixpath.normpath(f"/{mount['subPath'].text()}")
        for name, content in contents.items():
            if is_within(inside := posixpath.normpath(f"/{name}"), part):
                path = posixpath.normpath(f"{mount['mountPath'].path()}/{posixpath.relpath(inside, part)}")
                if path == "/" or path.startswith(("/proc/", "/sys/", "/dev/", "/.distlab/")):
                    mount["mountPath"].refuse(f"no file can be mounted at {path}")
                if self.files.setdefault(path, content) != content:
                    self._manifest.note_gap(mount, f"the pods mount different files at {path}, and all get the first")

    def place_disks(self, code: CodePaths, users: set[str]) -> None:
        """`users` are the places that the user has shared, made private or mounted, and so has decided."""
        homes: dict[tuple[str, str], str] = {}

        def precedence(mount: Entry) -> tuple[int, bool]:
            """A volume lies at its first mount, and links lead there from the others."""
            return len(mount["subPath"].text()), code.can_link(mount["mountPath"].path())

        for mount, kind, settings in sorted(self._disks, key=lambda each: precedence(each[0])):
            path, part = mount["mountPath"].path(), posixpath.normpath(f"/{mount['subPath'].text()}")
            volume = f"{kind} {(settings['claimName'] or mount['name']).text()}"
            if path == "/" or is_system(path) or kind not in (*_PRIVATE, *_SHARED):
                self._manifest.note_gap(mount, f"the `{kind}` at {path} is not mounted", path)
                continue
            if mount["readOnly"].is_on():
                self._manifest.note_gap(mount["readOnly"], f"{path} is writable, although it is mounted `readOnly`")
            outer = next((known for name, known in homes if name == volume and is_within(part, known)), None)
            if outer is None:
                place = homes[volume, part] = self._home(mount, kind, settings, code, users)
            else:
                place = posixpath.normpath(posixpath.join(homes[volume, outer], posixpath.relpath(part, outer)))
            if place != path and code.can_link(path):
                code.links[path] = place
            is_new = outer is None or (kind in _SHARED and part != outer)
            if is_new and place not in (*self.shared, *self.private) and (kind in _SHARED or place != "."):
                (self.shared if kind in _SHARED else self.private).append(place)
                self.empty_folders += [place] * (kind in ("emptyDir", "ephemeral"))

    def _home(self, mount: Entry, kind: str, settings: Entry, code: CodePaths, users: set[str]) -> str:
        manifest, path = self._manifest, mount["mountPath"].path()
        place, name = code.place(path), posixpath.basename(path)
        claim = manifest.find("PersistentVolumeClaim", settings["claimName"].text())
        modes = claim["spec"]["accessModes"].texts() if claim else []
        if claim and self._pods > 1 and modes and not any(each.endswith("Many") for each in modes):
            message = f"{path} is shared, although only one machine can mount a claim that is {modes[0]}"
            manifest.note_gap(claim["spec"]["accessModes"], message)
        if kind in ("emptyDir", "ephemeral") or path in users:
            return place
        if kind == "hostPath":
            message = f"the hostPath at {path} is private to each node; pass --shared {path} if your machines share it"
            manifest.note_gap(settings, message)
        if place == path and code.can_link(path) and kind in _SHARED and os.path.isdir(f"{code.project}/{name}"):
            place = name
        has_contents = kind in _SHARED and place != path and os.path.isdir(f"{code.project}/{place}")
        if not (has_contents or claim or settings["claimName"].text() in manifest.new_claims):
            cure = (
                f"put them in the project's {name if place == path else place}/" if kind in _SHARED else "use --mount"
            )
            manifest.note_gap(settings, f"{path} starts empty; if the job needs files there, {cure}", path)
        return place
