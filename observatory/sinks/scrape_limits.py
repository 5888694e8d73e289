"""Keeps the endpoint from using up the threads, the file descriptors and the time of a training process."""

import contextlib
import multiprocessing.connection
import socket
import threading
from typing import Any

_MOST_CONNECTIONS = 64
_PATIENCE = 10.0  # seconds, for a peer that neither sends nor reads


def limit_connections(server: Any) -> None:
    """One beyond the limit is closed at once."""
    free, serve = threading.Semaphore(_MOST_CONNECTIONS), server.finish_request

    def finish_request(connection: socket.socket, address: object) -> None:
        try:
            with contextlib.suppress(OSError):
                connection.settimeout(_PATIENCE)
                serve(connection, address)
        finally:
            free.release()

    server.finish_request = finish_request
    server.verify_request = lambda connection, address: free.acquire(blocking=False)


def sleep_between_scrapes(server: Any) -> None:
    """Or it would take the GIL twice a second, to look for a shutdown that nobody asks for."""
    server.service_actions = lambda: multiprocessing.connection.wait([server.socket])
