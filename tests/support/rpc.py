"""A worker's gRPC service, called directly."""

import contextlib

import grpc

from petalgate_common.config.settings import GrpcOptions
from petalgate_common.rpc.channel_options import CHANNEL_OPTIONS
from petalgate_common.security.tls import grpc_tls
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub
from tests.support.processes import wait_for


@contextlib.contextmanager
def connect(address, options=(), secret_file=None):
    options = [*CHANNEL_OPTIONS, *options]
    if secret_file:
        tls = grpc_tls(GrpcOptions(secret_file=secret_file))
        options.append(("grpc.ssl_target_name_override", tls.name))
    with (
        grpc.secure_channel(address, tls.for_client(), options)
        if secret_file
        else grpc.insecure_channel(address, options) as channel
    ):
        yield WorkerStub(channel)


def state(stub):
    call = stub.WatchState(pb.WatchStateRequest(), wait_for_ready=True, timeout=120)
    try:
        return next(call)
    finally:
        call.cancel()


def wait_ready(stub):
    wait_for(lambda: state(stub).phase == pb.PHASE_READY, "the worker to be ready")


def request(prompt, max_tokens, *, resume=(), **sampling):
    return pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=prompt, max_tokens=max_tokens)],
        sampling=pb.Sampling(**{"temperature": 0, "ignore_eos": True, **sampling}),
        resume=resume,
    )


def collect(call):
    """All of a call's deltas, as one."""
    whole = pb.Delta()
    for response in call:
        for delta in response.deltas:
            text = whole.text + delta.text
            whole.MergeFrom(delta)
            whole.text = text
    return whole
