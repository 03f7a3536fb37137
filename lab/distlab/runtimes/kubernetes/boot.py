"""Process 1 of a pod, whose text is the pod's command. It waits for the lab, unpacks the lab's files, and runs one.

The lab comes by `exec` and hands its streams over, since all that process 1 prints goes to the cluster's logs.
"""

import importlib
import marshal
import os
import socket
import sys
import zlib

# A pod that a killed lab never reached ends after this time.
_PATIENCE_S = 30


def _read(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return bytes(data)


def _read_message() -> bytes:
    return zlib.decompress(_read(int.from_bytes(_read(4), "big")))


def _unpack() -> None:
    files = marshal.loads(_read_message())
    for folder in sorted({path.rpartition("/")[0] for path in files}):
        os.makedirs(folder, exist_ok=True)
    for path, content in files.items():
        with open(path, "wb") as file:
            file.write(content)
        # The compiled files are of sources with this time.
        os.utime(path, (0, 0))


if __name__ == "__main__":
    if sys.hexversion < 0x030A0000:
        sys.exit("it is {}.{}".format(*sys.version_info))
    place, library = sys.argv[1:]
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(place)
        server.listen()
        server.settimeout(_PATIENCE_S)
        try:
            line = server.accept()[0]
        except TimeoutError:
            sys.exit("the lab did not come")
    with line:
        for number, fd in enumerate(socket.recv_fds(line, 1, 3)[1]):
            os.dup2(fd, number)
            os.close(fd)
    os.unlink(place)
    os.write(1, b".")
    _unpack()
    module, arguments = marshal.loads(_read_message())
    sys.path.append(library)
    importlib.import_module(module).main(*arguments)
