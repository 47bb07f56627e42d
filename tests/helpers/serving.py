"""Starts the test server on the loopback interface, and sends it requests."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import threading
import time

from support import WORKLOADS, Outcome


class Server(contextlib.AbstractContextManager):
    def __init__(self, launcher, framework, *habits):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        command = list(map(str, [*launcher, WORKLOADS / "serves.py", framework, self.port, *habits]))
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True)

    def __enter__(self):
        deadline = time.monotonic() + 120
        while not self.answers("/up"):
            assert time.monotonic() < deadline and self.process.poll() is None, self.outcome().err
            time.sleep(0.1)
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def answers(self, path="/embed"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            try:
                connection.request("GET", path)
                return bool(connection.getresponse().read())
            except (OSError, http.client.HTTPException):
                return False

    def request(self, count, path="/embed"):
        """Return how many were answered."""
        return sum(self.answers(path) for _ in range(count))

    @contextlib.contextmanager
    def under_load(self):
        """Yield a list that says of each request whether it was answered."""
        answered, is_over = [], threading.Event()

        def send():
            while not is_over.wait(0.005):
                answered.append(self.answers())

        (thread := threading.Thread(target=send)).start()
        try:
            yield answered
        finally:
            is_over.set()
            thread.join()

    def outcome(self):
        out, err = self.process.communicate(timeout=200)
        return Outcome(self.process.returncode, out, err)
