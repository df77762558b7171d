"""`python health.py gateway|worker|node`: fails, and says why, unless this container's process is well."""

import os
import socket
import sys
from http.client import HTTPConnection


def gateway() -> None:
    """It can generate."""
    connection = HTTPConnection("127.0.0.1", int(os.environ["PETALGATE_PORT"]))
    connection.request("GET", "/readyz")
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(response.read().decode())


def worker() -> None:
    """It has loaded its weights and reaches every block."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from petalgate_common.config.settings import GrpcOptions
    from petalgate_common.rpc.channel_options import CHANNEL_OPTIONS
    from petalgate_common.security.tls import grpc_tls

    tls = grpc_tls(GrpcOptions.model_validate({"secret_file": os.environ["PETALGATE_SECRET_FILE"]}))
    assert tls
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", tls.name)]
    with grpc.secure_channel(f"127.0.0.1:{_port('PETALGATE_ADDR')}", tls.for_client(), options) as channel:
        try:
            status = HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status
        except grpc.RpcError as error:
            sys.exit(f"the worker does not answer: {error.details()}")
    if status != HealthCheckResponse.SERVING:
        sys.exit("the worker is draining, or some blocks have no node")


def node() -> None:
    """It listens to the swarm. Whether its blocks are loaded shows in the workers' health."""
    socket.create_connection(("127.0.0.1", _port("PETALGATE_LISTEN"))).close()


def _port(variable: str) -> int:
    return int(os.environ[variable].rpartition(":")[2])


if __name__ == "__main__":
    socket.setdefaulttimeout(5)
    try:
        {"gateway": gateway, "worker": worker, "node": node}[sys.argv[1]]()
    except OSError as error:
        sys.exit(f"the {sys.argv[1]} does not answer: {error}")
