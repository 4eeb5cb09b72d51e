"""Binding a port, and serving on it until a signal."""

import ipaddress
import os
import signal
import socket
import threading
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.serving.settings import TOKEN_VARIABLE, ServeSettings


def server_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token.isascii() or not token.isprintable():
        raise InputError(f"{TOKEN_VARIABLE} holds characters that a header cannot. Set it again.")
    return token


def bound_socket(settings: ServeSettings, token: str) -> socket.socket:
    """A socket that is bound, and does not listen yet.

    It is made before the reward loads, so that a port in use is reported at once.
    """
    try:
        candidates = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = candidates[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not token and not settings.allow_no_token:
            raise InputError(
                f"on {settings.host}, other machines could use this reward. "
                f"Set {TOKEN_VARIABLE} to a secret, or give --allow-no-token."
            )
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise _unusable(settings.host, settings.port, error) from error
    return listener


def _unusable(host: str, port: int, error: Exception) -> InputError:
    return InputError(f"cannot listen on {host}:{port} ({error}). Choose another.")


def answer_until_stopped(app: Any, listener: socket.socket, name: str) -> None:
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False))
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(server.config.backlog)
    except OSError as error:  # another server has begun to listen there since
        raise _unusable(host, port, error) from error
    # uvicorn sets no handlers outside the main thread. `handle_exit` lets accepted work finish.
    stop_signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, server.handle_exit) for number in stop_signals}
    try:
        log.info(f"serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        # In a thread, as a notebook's own event loop is already running.
        worker = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        worker.start()
        worker.join()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
