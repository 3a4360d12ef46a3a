"""A worker process. It opens a toolchain, which compiles its kernels once, and answers until its parent goes."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from threading import Thread

from ...runtime.errors import InputError, TensorRollError, UnavailableError


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def serve(parent: Connection) -> None:
    """Each answer is a result or an error."""
    kind, simulator = parent.recv()
    try:
        toolchain = kind(simulator)
    except UnavailableError as error:
        return parent.send(error)
    except Exception as error:
        message = f"{kind.package} does not start: {_gist(error)}; pip install --force-reinstall {kind.package}"
        return parent.send(UnavailableError(message, "failed"))
    parent.send(None)
    while True:
        method, calls = parent.recv()
        try:
            parent.send([getattr(toolchain, method)(*arguments) for arguments in calls])
        except InputError as error:
            parent.send(error)
        except BaseException as error:  # Rust's panics, and Q#'s failures, are no Exception.
            parent.send(TensorRollError(f"{toolchain.device} failed: {_gist(error)}; use --backend cpu"))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_leave_with_parent, daemon=True).start()
    serve(Connection(int(sys.argv[1])))
