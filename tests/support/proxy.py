"""A TCP proxy that stands for a Kubernetes Service."""

import contextlib
import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer


class Proxy(ThreadingTCPServer):
    """Sends each new connection to the port `backend`. As with a Service, a connection stays where it first went.

    While `flowing` is cleared, nothing passes and nothing is closed, as when a node has lost its power.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, backend):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.backend = backend
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.connections = 0  # how many there have been
        self.reads = 0  # how often bytes have passed, either way
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}).start()

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Forwarder(BaseRequestHandler):
    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.server.backend)) as pod:
            answers = threading.Thread(target=self.copy, args=(pod, self.request), daemon=True)
            answers.start()
            self.copy(self.request, pod)
            answers.join()

    def copy(self, source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.server.flowing.wait()
                target.sendall(data)
                self.server.reads += 1
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
