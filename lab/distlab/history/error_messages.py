"""The fixed messages of the system and of libraries, which may identify an error. A job's own words never do."""

from __future__ import annotations

import re

from distlab.history.history import History
from distlab.protocol.events import Raised

_TIMEOUTS = (
    r"Timed out waiting \d+ms|Timed out after \d+ seconds waiting for clients|wait timeout after \d+ms|Socket Timeout"
    r"|failed to pass monitoredBarrier in \d+ ms|Watchdog caught collective operation timeout|Operation timed out!"
)
TIMED_OUT = re.compile(_TIMEOUTS)
"""A call of `torch.distributed` gave up waiting."""
LOST_PEER = re.compile(
    r"Connection closed by (remote )?peer|Connection was likely closed"
    r"|DistNetworkError|DistStoreError|Rendezvous(Connection|Timeout|Closed)Error|failed to recv, got 0 bytes"
    r"|Application timeout caused pair closure|connectFullMesh failed"
    r"|pair\.cc:\d+\] (Read|Write|writev|connect|Connection|Socket)|failed to pass monitoredBarrier"
    rf"|ncclRemoteError|remote process exited|{_TIMEOUTS}",
    re.IGNORECASE,
)
"""What gloo, NCCL and torch's stores say when a peer has gone or does not come."""
GLOO_REFUSES = re.compile(r"EnforceNotMet|\[enforce fail at \S*gloo/|Received data size doesn't match")
# The system says these of any pipe or socket, so only the history can tell whether a peer was at the other end.
BROKEN_PIPE = re.compile(r"Broken pipe|BrokenPipeError")
CONNECTION_LOST = re.compile(
    r"Connection (reset by (remote )?peer|refused)|Connection(Reset|Refused|Aborted)Error|RemoteDisconnected",
    re.IGNORECASE,
)
PORT_TAKEN = re.compile(r"EADDRINUSE|address already in use|Errno 98\b", re.IGNORECASE)
ENOENT = re.compile(r"No such file or directory|FileNotFoundError")
# Each library has its own words for this. They count only together with a path.
NO_SUCH_FILE = re.compile(
    r"no such file|FileNotFound|not found|n[o']t (be )?(find|found|exist|open|load)|unable to (open|find)|missing",
    re.IGNORECASE,
)
NO_SUCH_NAME = re.compile(
    r"gaierror|\[Errno -[235]\]|Name or service not known|Temporary failure in name resolution|NameResolutionError"
    r"|No address associated with hostname|Could not resolve host|unable to resolve host|gai error"
    r"|DNS resolution failed|Unable to find address for|no such host|\bdns error"
)
NO_ROUTE = re.compile(r"Network is unreachable|No route to host|\[Errno 1(01|13)\]", re.IGNORECASE)
NO_CONNECTION = re.compile(
    r"\b\w*Connect(ion)?\w*(Error|Timeout|Failure)\b|\b(URLError|MaxRetryError|TimeoutError|socket\.timeout)\b"
    r"|Connection (refused|timed out|reset by peer|closed by peer)|[Ff]ailed to connect|Couldn't connect to server"
    r"|Dist(Network|Store)Error|Rendezvous\w+Error|Socket Timeout|socket has timed out|connectFullMesh|pair\.cc:\d+\]"
    r"|Timed out (after|waiting) \d+|StatusCode\.(UNAVAILABLE|DEADLINE_EXCEEDED)|P2P\w*Error|DHTNode bootstrap failed"
    r"|\bdial (tcp|backoff)|failed to dial"
)
_UNPICKLER = r"WeightsUnpickler error:\s*"
WHY_NOT_LOADED = re.compile(rf"{_UNPICKLER}(.*?)(?:\. Please|$)", re.MULTILINE)
"""`torch.load` gives this cause only after several lines of general advice."""
NOT_ONLY_WEIGHTS = re.compile(rf"{_UNPICKLER}Unsupported global")
_SHARDED_CHECKPOINT = re.compile(r"CheckpointException ranks:dict_keys\(\[([\d, ]+)\]\)")


def chain_of(raised: Raised) -> list[str]:
    """An exception and those behind it, each as "Type: message"."""
    return [f"{raised.type}: {raised.message}", *raised.causes]


def is_jobs_own(history: History, raised: Raised, place: int = 0) -> bool:
    """Whether a statement of the job's made the exception at that place in the chain. Older runs do not say."""
    file = raised.raised_in[place] if place < len(raised.raised_in) else None
    return file is not None and history.is_user_code(file)


def without_own_words(history: History, raised: Raised) -> list[str]:
    """The chain, with only the types of the exceptions that the job made itself."""
    chain = enumerate(chain_of(raised))
    return [text.partition(":")[0] if is_jobs_own(history, raised, place) else text for place, text in chain]


def ranks_at_fault(errors: list[str]) -> list[int] | None:
    """A sharded save or load raises on every rank, and says on which ones it failed."""
    found = next(filter(None, map(_SHARDED_CHECKPOINT.search, errors)), None)
    return [int(rank) for rank in re.findall(r"\d+", found[1])] if found else None
