"""A worker's gRPC service, called directly."""

import contextlib

import grpc

from petalgate_proto.transport import CHANNEL_OPTIONS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub
from tests.support.processes import wait_for


@contextlib.contextmanager
def connect(address, options=()):
    with grpc.insecure_channel(address, [*CHANNEL_OPTIONS, *options]) as channel:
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
