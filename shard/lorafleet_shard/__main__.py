"""`python -m lorafleet_shard shard|loader LAUNCH`: a process that serves until its parent is gone."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

PR_SET_PDEATHSIG = 1
THREADS = 256  # a call to a source that hangs takes one


def main() -> None:
    # A signal to every process of a service must leave the router time to drain, so only the parent ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # works even when this process is frozen
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    import grpc
    from google.protobuf.json_format import Parse

    from lorafleet_proto import CHANNEL_OPTIONS, SECRET_VARIABLE, shard_pb2, shard_pb2_grpc
    from lorafleet_shard.guard import SecretInterceptor
    from lorafleet_shard.loader.service import Loader
    from lorafleet_shard.service import Shard

    role = sys.argv[1]
    launch = Parse(sys.argv[2], shard_pb2.Launch())
    guards: list[grpc.ServerInterceptor] = (
        [] if launch.address.startswith("unix:") else [SecretInterceptor(os.environ[SECRET_VARIABLE])]
    )
    server = grpc.server(ThreadPoolExecutor(THREADS), interceptors=guards, options=CHANNEL_OPTIONS)
    shard_pb2_grpc.add_ShardServicer_to_server({"shard": Shard, "loader": Loader}[role](launch), server)
    server.add_insecure_port(launch.address)
    server.start()
    sys.stdin.buffer.read()  # the parent never writes, and its end closes when it dies
    os._exit(0)


if __name__ == "__main__":
    main()
