"""Unmodified Petals, as a server or as a client. Runs in `.venv-stock`, on loopback only."""

import argparse
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hivemind
import torch

PRIVATE = {
    "host_maddrs": ["/ip4/127.0.0.1/tcp/0"],
    "nat_port_map": False,
    "auto_nat": False,
    "use_relay": False,
}


def restore_hivemind_names() -> None:
    """Petals expects the top-level names of hivemind 1.1.10."""
    for name in ("p2p", "compression", "utils", "utils.asyncio", "utils.nested", "utils.tensor_descr"):
        for key, value in vars(importlib.import_module(f"hivemind.{name}")).items():
            if not key.startswith("_"):
                vars(hivemind).setdefault(key, value)


def serve(args: argparse.Namespace) -> None:
    from petals.server.server import Server
    from petals.utils.convert_block import QuantType

    server = Server(
        initial_peers=args.peer,
        dht_prefix=args.dht_prefix,
        converted_model_name_or_path=args.model,
        block_indices=args.blocks,
        # A number, since "auto" runs an internet speed test.
        throughput=100.0,
        torch_dtype=args.dtype,
        device=args.device,
        # On CUDA its default is nf4.
        quant_type=QuantType.NONE,
        # Its default is 8 processes, which fewer cores would only have to switch between.
        num_handlers=min(8, os.cpu_count()),
        attn_cache_tokens=args.cache_tokens,
        inference_max_length=args.max_length,
        step_timeout=args.idle_timeout,
        reachable_via_relay=False,
        use_auto_relay=False,
        **PRIVATE,
    )
    print(f"--peer {server.dht.get_visible_maddrs()[0]}", flush=True)
    server.run()


def load_client(args: argparse.Namespace) -> torch.nn.Module:
    from petals import AutoDistributedModelForCausalLM
    from petals.client import inference_session
    from petals.client.routing import sequence_manager

    dht = hivemind.DHT(args.peer, client_mode=True, start=True, **PRIVATE)

    class PrivateDHT(type):
        """The client builds its own DHT, with port mapping on, and takes no argument for another."""

        def __call__(cls, *_: object, **__: object) -> hivemind.DHT:
            return dht

        def __instancecheck__(cls, value: object) -> bool:
            return value is dht

    # Its destructor waits for the event loop, and so hangs the client when it happens to run on that loop.
    inference_session._ServerInferenceSession.__del__ = lambda self: threading.Thread(
        target=self.close, daemon=True
    ).start()
    sequence_manager.DHT = PrivateDHT("DHT", (), {})
    return AutoDistributedModelForCausalLM.from_pretrained(
        args.model,
        initial_peers=args.peer,
        dht_prefix=args.dht_prefix,
        torch_dtype=getattr(torch, args.dtype),
        max_retries=3,
        allowed_servers=args.allow,
    ).to(args.device)


def _run(model: torch.nn.Module, args: argparse.Namespace, clients: list[list[list[int]]]) -> str:
    """Takes a list of prompts per client; each client is a thread that sends its own in turn."""
    sampling = {"do_sample": True, "top_k": 0} if args.temperature else {"do_sample": False}

    def client(prompts: list[list[int]], tokens: int = args.tokens) -> list[list[int]]:
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, **sampling}
        inputs = [torch.tensor([ids], device=args.device) for ids in prompts]
        return [model.generate(ids, **options)[0, ids.shape[1] :].tolist() for ids in inputs]

    client(clients[0][:1], tokens=4)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as threads:
        replies = list(threads.map(client, clients))
    return json.dumps({"replies": replies, "seconds": time.perf_counter() - started})


def generate(args: argparse.Namespace) -> None:
    print("result", _run(load_client(args), args, json.loads(args.prompts)), flush=True)


def stand_by(args: argparse.Namespace) -> None:
    """Runs each list of prompts that is written to the pipe named by --prompts."""
    model = load_client(args)
    with Path(args.prompts).open() as pipe:
        print("standing by", flush=True)
        for number, line in enumerate(pipe):
            print("round", number, _run(model, args, json.loads(line)), flush=True)


def main(roles: dict[str, Callable[[argparse.Namespace], None]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=roles)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dht-prefix", default="stock")
    parser.add_argument("--peer", action="append", default=[])
    parser.add_argument("--blocks")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache-tokens", type=int, default=16384)
    parser.add_argument("--max-length", type=int)
    parser.add_argument("--idle-timeout", type=float, default=300)
    parser.add_argument("--allow", action="append", help="a peer id that the client may use; default: all")
    parser.add_argument("--prompts")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=int, choices=[0, 1], default=1)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    restore_hivemind_names()
    roles[arguments.role](arguments)
    sys.stdout.flush()
    # A client's destructors can block for ever.
    os._exit(0)


if __name__ == "__main__":
    main({"serve": serve, "generate": generate, "stand-by": stand_by})
