"""Finds the numbers in what a job printed, wrote and logged, and gives each a key that is the same in another run."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from distlab.protocol.colours import without_colours
from distlab.protocol.evaluation import Logged, Wrote

_DIGITS = r"[-+]?(?:\d+\.\d+|\.\d+|\d+\.(?!\w)|\d+)(?:e[-+]?\d{1,3})?"
# Not the digits of a name, as in top1, top-5 or Acc@1.
_NUMBER = re.compile(rf"(?<![\w.@])(?<![a-z]-)(?:{_DIGITS}|-?(?:nan|inf)\b)", re.IGNORECASE)
_LIST = re.compile(rf"\[\s*(?:{_DIGITS}|nan)(?:[,\s]+(?:{_DIGITS}|nan|\.\.\.))+,?\s*\]?", re.IGNORECASE)
_WRAPPER = re.compile(r"\b(?:tensor|array|(?:np|numpy)\.\w+)\(\[?|, (?:device|dtype|grad_fn)=[^,)]*")
_WORD = re.compile(r"[^\W\d][\w@/.-]*(?<![./-])")
_OF_A_RANK = re.compile(r"(rank|gpu|worker|proc|process|node|cuda)[_-]?\d+", re.IGNORECASE)
_LOG_LEVELS = ("INFO", "DEBUG", "WARNING", "root", "__main__")
_MOST_KEYS = 2000


class Key(NamedTuple):
    source: str
    """"output", "text", "json", "csv", or a logger."""
    context: str
    """What stands before the name in its line, or the words in its row."""
    name: str


class Value(NamedTuple):
    key: Key
    number: float
    precision: float = 0.0
    """Half a unit of its last digit, if it may have been rounded."""
    is_count: bool = False
    """It is written as a whole number, and is no percentage."""
    unit: str = ""
    """The word that follows it."""
    line: str = ""
    path: str = ""


def _general(text: str) -> str:
    """Without the numbers, dates and ids that change from line to line and from run to run."""
    text = re.sub(r"[\w.+-]*\d[\w.+-]*|\b(?:nan|inf)\b", " 0 ", text, flags=re.IGNORECASE)
    return " ".join(re.findall(r"\w+", text))


def _name(text: str) -> str:
    return _OF_A_RANK.sub(r"\1", text)


def _precision(text: str) -> float:
    exponent = Decimal(text).as_tuple().exponent
    return float(f"5e{exponent - 1}") if isinstance(exponent, int) else 0.0


def _is_whole(text: str) -> bool:
    return text.lstrip("+-").isdigit()


def in_line(line: str, source: str = "output", path: str = "") -> Iterator[Value]:
    line = without_colours(line)
    # A list holds samples, batches or classes, and nothing says which.
    text = _LIST.sub("[]", _WRAPPER.sub(" ", line))
    numbers, name, unnamed = list(_NUMBER.finditer(text)), "", 0
    for at, found in enumerate(numbers):
        before = text[numbers[at - 1].end() if at else 0 : found.start()]
        after = text[found.end() : numbers[at + 1].start() if at + 1 < len(numbers) else None]
        phrases = [_WORD.findall(part) for part in re.split(r"[,;|\]\t]|\s[-*]\s", before)]
        if at and re.match(r"[A-Za-z]", before):
            del phrases[0][0]  # The unit of the number before.
        words = [each for each in [[], *filter(None, phrases)][-1] if each not in _LOG_LEVELS]
        unit = following[1] if (following := re.match(r" ?(%|[A-Za-z/]+)", after)) else ""
        unnamed = 0 if words else unnamed + 1
        name = _name(" ".join(words[-3:])) if words else name or "".join(_WORD.findall(after)[:1])
        shown = f"{name} ({unnamed + 1})" if name and unnamed and at else name or f"number {at + 1}"
        if re.search(r"\.(pth?|tar|ckpt|bin|safetensors)$", name):
            continue  # A list of the best checkpoints, which differs with how many there are.
        key = Key(source, _general(text[: found.start()]), shown)
        number, is_count = float(found[0]), _is_whole(found[0]) and unit != "%"
        total = numbers[at + 1][0] if at + 1 < len(numbers) and after.strip() in ("/", "of", "out of") else ""
        if is_count and total.isdigit() and number <= float(total) > 0:
            yield Value(key, number / float(total), line=line, path=path)
        else:
            yield Value(key, number, _precision(found[0]), is_count, unit, line, path)


def in_log(record: Logged) -> Iterator[Value]:
    for name, number in record.values.items():
        yield _stored(Key(record.logger, "", _name(name)), number, "")


def _stored(key: Key, number: float, path: str) -> Value:
    """A job may round before it stores."""
    is_count = isinstance(number, int)
    number = float(number) if abs(number) < 1e300 or not is_count else math.inf
    return Value(key, number, _precision(repr(number)), is_count, path=path)


class Files:
    """Reads the files of one process, since a table's header may have been written when it was opened earlier."""

    def __init__(self) -> None:
        self._headers: dict[str, tuple[str, list[str]]] = {}

    def read(self, pieces: Sequence[Wrote]) -> Iterator[tuple[int, Value]]:
        """From one opening of a file. Each value comes with the place of the piece that finished it."""
        path, whole = pieces[0].path, "".join(each.text for each in pieces)
        is_row = pieces[0].appends or path.endswith((".jsonl", ".ndjson"))
        if (document := _json(whole)) is not None:
            yield from ((len(pieces) - 1, each) for each in _in_document(document, is_row, path))
            return
        for at, piece in enumerate(pieces):
            for line in piece.text.splitlines():
                if (document := _json(line)) is not None:
                    values = _in_document(document, True, path)
                else:
                    values = self._in_table(line, path) or list(in_line(line[:4000], "text", path))
                yield from ((at, each) for each in values)

    def _in_table(self, line: str, path: str) -> list[Value]:
        for delimiter in ",\t;" if len(line) < 100_000 else "":
            cells = [each.strip() for each in next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])]
            is_table = len(cells) > 1 or (delimiter == ";" and cells and path.endswith(".csv"))
            if is_table and not any(map(_NUMBER.fullmatch, cells)) and not re.search(r"\d\.\d", line):
                self._headers[path] = (delimiter, cells)
                return []
        delimiter, header = self._headers.get(path, (",", []))
        cells = next(csv.reader([line[:100_000].replace("\0", "")], delimiter=delimiter), [])
        if len(cells) != len(header):
            return []
        cells = [_WRAPPER.sub("", each).strip(" )]%") for each in cells]
        context = _words_among(cells)
        return [
            Value(Key("csv", context, _name(name)), float(cell), _precision(cell), _is_whole(cell), path=path)
            for name, cell in zip(header, cells, strict=True)
            if _NUMBER.fullmatch(cell)
        ]


def _words_among(cells: Sequence[object]) -> str:
    """Those that tell rows apart, such as "train" and "val"."""
    words = (each for each in cells if isinstance(each, str) and not _NUMBER.fullmatch(each))
    return " ".join(each for each in words if re.fullmatch(r"[A-Za-z][\w/@-]{0,23}", each) and not _is_an_id(each))


def _is_an_id(word: str) -> bool:
    return bool(re.search(r"\d.*[A-Za-z]|\d{3}", word) or _OF_A_RANK.fullmatch(word))


def _json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _in_document(document: Any, is_row: bool, path: str) -> list[Value]:
    values: list[Value] = []
    waiting = [(document, "", "", is_row)]
    while waiting:
        node, name, context, is_row = waiting.pop()
        if isinstance(node, dict):
            context = _words_among(list(node.values())) if is_row else context
            inner = [(each, f"{name}.{key}" if name else key, context, False) for key, each in node.items()]
            waiting += reversed(inner)
        elif isinstance(node, list):
            waiting += [(each, name, context, True) for each in reversed(node)]
        elif type(node) in (int, float):
            values.append(_stored(Key("json", context, _name(name) or "the value"), node, path))
        elif isinstance(node, str) and _NUMBER.fullmatch(text := node.rstrip("%")):
            values.append(Value(Key("json", context, _name(name)), float(text), _precision(text), path=path))
    # So many names make a vocabulary, or a table of samples.
    return values if len({each.key for each in values}) <= _MOST_KEYS else []
