"""An `ssh` command line, read as OpenSSH reads it."""

from __future__ import annotations

_SWITCHES = "1246AaCfGgKkMNnqsTtVvXxYy"
_WITH_A_VALUE = "BbcDEeFIiJLlmOoPpQRSWw"


class Arguments:
    def __init__(self, words: list[str]) -> None:
        """Raises ValueError with what ssh would say."""
        self.flags: dict[str, str] = {}
        self.settings: dict[str, str] = {}
        """Those of `-o`, by their names in lower case. The first value of each counts."""
        rest = list(words)
        has_ended = self._take_flags(rest)
        destination = rest.pop(0) if rest else ""
        if not has_ended:
            self._take_flags(rest)
        self.command = " ".join(rest)
        host, port = destination.rpartition("@")[2], ""
        if destination.startswith("ssh://"):
            host, _, port = host.removeprefix("ssh://").partition(":")
        self.host = self.settings.get("hostname", host)
        port = self.flags.get("p") or port or self.settings.get("port", "22")
        if not (port.isdecimal() and 0 < int(port) < 1 << 16):
            raise ValueError(f"Bad port '{port}'")
        self.port = int(port)
        timeout = self.settings.get("connecttimeout", "").removesuffix("s")
        self.timeout_s = int(timeout) if timeout.isdecimal() else 0

    def _take_flags(self, words: list[str]) -> bool:
        """Takes them off the front. True if `--` ended them."""
        while words and words[0].startswith("-") and len(words[0]) > 1:
            if (letters := words.pop(0)[1:]) == "-":
                return True
            while letters:
                letter, letters = letters[0], letters[1:]
                if letter in _SWITCHES:
                    self.flags[letter] = self.flags.get(letter, "") + letter
                elif letter not in _WITH_A_VALUE:
                    raise ValueError(f"unknown option -- {letter}")
                elif not letters and not words:
                    raise ValueError(f"option requires an argument -- {letter}")
                else:
                    self._set(letter, letters or words.pop(0))
                    break
        return False

    def _set(self, letter: str, value: str) -> None:
        self.flags.setdefault(letter, value)
        if letter == "o":
            name, _, setting = value.strip().replace("=", " ", 1).partition(" ")
            self.settings.setdefault(name.lower(), setting.strip())
