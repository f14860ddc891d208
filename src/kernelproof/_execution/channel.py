"""Messages between the runner and its own worker, over a private socket pair."""

import io
import pickle
import socket
import struct
from typing import Any

import ml_dtypes
import numpy as np

FREE_ON_GPU = "free on the GPU"  # the message that asks a worker how many bytes of its GPU are free


def send(connection: socket.socket, message: object) -> None:
    """Sends a message, and then its arrays as raw bytes, so that large operands are not copied."""
    arrays: list[np.ndarray] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[str, tuple[int, ...]] | None:
            if not isinstance(value, np.ndarray):
                return None
            arrays.append(np.ascontiguousarray(value))
            return value.dtype.name, value.shape

    head = io.BytesIO()
    Pickler(head).dump(message)
    connection.sendall(struct.pack("Q", head.tell()) + head.getvalue())
    for array in arrays:
        if array.size:
            connection.sendall(array.reshape(-1).view(np.uint8).data)


def receive(connection: socket.socket) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: tuple[str, tuple[int, ...]]) -> np.ndarray:
            dtype, shape = np.dtype(getattr(ml_dtypes, description[0], description[0])), description[1]
            return _read(connection, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

    (size,) = struct.unpack("Q", _read(connection, 8).tobytes())
    return Unpickler(io.BytesIO(_read(connection, size).tobytes())).load()


def _read(connection: socket.socket, size: int) -> np.ndarray:
    content = np.empty(size, np.uint8)
    rest = content.data
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return content
