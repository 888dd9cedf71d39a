"""A real Redis on loopback."""

import select
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

from harness.servers import eventually, free_port, is_listening


class RedisServer:
    def __init__(self, folder, *options):
        self.port, self._folder, self._options = free_port(), folder, options
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._options]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(lambda: is_listening(self.port))

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        """It accepts connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def behind_a_relay(self):
        with Relay(self.port) as relay:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            try:
                yield relay
            finally:
                relay.shutdown()


class Relay(socketserver.ThreadingTCPServer):
    """Passes on what a local port says, `delay` seconds late."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        self.delay = 0
        self._port = port

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self._port)) as server, suppress(OSError):
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                data = source.recv(2**16)
                if not data:
                    return
                if source is server:
                    time.sleep(self.delay)
                (client if source is server else server).sendall(data)


@contextmanager
def running_redis(folder, *options):
    server = RedisServer(folder, *options)
    server.start()
    try:
        yield server
    finally:
        server.kill()
