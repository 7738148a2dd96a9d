"""The program of a local worker. It answers calls from stdin on stdout, and ends as soon as stdin closes.

The system closes stdin when the parent dies, however it dies, so no worker outlives its command. This file is run as a
script and imports only the standard library, so that it watches the parent before any slow import begins.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
from queue import SimpleQueue
from typing import BinaryIO


def serve() -> None:
    """Receive an object, and then call its methods. Each message is a pickle, sent as pickled bytes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process of a terminal. The parent handles it.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a model or an agent prints must not end up among the replies.
    sys.stdout = sys.stderr
    messages: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, messages), daemon=True).start()

    from soto_env.errors import SotoError

    host = pickle.loads(messages.get())
    while True:
        try:
            method, arguments = pickle.loads(messages.get())
            reply = getattr(host, method)(*arguments)
        except (SotoError, OSError) as error:
            reply = SotoError(str(error))
        except Exception:
            reply = RuntimeError(f"A worker failed.\n{traceback.format_exc()}")
        pickle.dump(reply, replies)
        replies.flush()


def _listen(requests: BinaryIO, messages: SimpleQueue[bytes]) -> None:
    try:
        while True:
            messages.put(pickle.load(requests))
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()
