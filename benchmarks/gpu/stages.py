"""One benchmark: `python -m benchmarks.gpu.stages NAME DEVICE BLOCKS FOLDER`. It adds lines to results.jsonl."""

import functools
import json
import logging
import statistics
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import torch
import transformers
import uvloop

from benchmarks.gpu.spans import two_spans
from benchmarks.gpu.workload import Workload, decode_rate, prefill_rate, wait_for
from petalgate_worker.engine.local_route import LocalRouter
from petalgate_worker.model.block_formats import ggml_format
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.gpu.cards import card_of
from petalgate_worker.model.kernels.checks import KERNELS, library_versions
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.model.tracing.traced_model import TracedModel
from tests.kernels.interpreter import adapt_interpreter

_Figures = AsyncIterator[dict[str, object]]
_STEP_SECONDS = 600


async def limits(workload: Workload, _: Path) -> _Figures:
    """The best of several tries, on random data, since a card multiplies zeros faster."""
    device, dtype = workload.placement.device, workload.placement.dtype
    size = 8192 if device.type == "cuda" else 512

    def seconds(function: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            started = wait_for(device)
            for _ in range(10):
                function()
            times.append((wait_for(device) - started) / 10)
        return min(times)

    source, target = torch.randn(2, 8 * size, size, dtype=dtype, device=device)
    copying, reading = seconds(lambda: target.copy_(source)) / 2, seconds(source.sum)
    blocks, versions = workload.config["num_hidden_layers"], {"torch": torch.__version__} | library_versions()
    yield {
        "card": card_of(device).name,
        "setup": f"{blocks} blocks of width {workload.config['hidden_size']} in {dtype}; many is "
        f"{workload.sequences} sequences of {workload.context:,} tokens; {', '.join(map(' '.join, versions.items()))}",
        "bytes_per_second": source.nbytes / min(copying, reading),
        "operations_per_second": 2 * size**3 / seconds(lambda: source[:size] @ target[:size].T),
    }


async def dense(workload: Workload, folder: Path) -> _Figures:
    """Each rate comes with a token's work: the bytes that it must read, or its arithmetic operations."""
    model, compute, itemsize = (
        workload.model(),
        ComputeThread(None, _STEP_SECONDS),
        workload.placement.dtype.itemsize,
    )
    span, config = range(model.num_blocks), model.config
    runner = workload.runner(model, span, workload.sequences)
    weights = _block_weights(model)
    weight_bytes = (weights + config.vocab_size * config.hidden_size) * itemsize
    token_bytes = runner.layout.token_bytes(2**15)
    async with workload.engine(model, LocalRouter(runner, compute, workload.step_tokens), compute) as engine:
        kv_bytes = (workload.short_prompt + workload.reply / 2) * token_bytes
        yield {"dense_1": await workload.single_rate(engine), "dense_1_work": weight_bytes + kv_bytes}
        prompts = workload.prompts(workload.sequences, workload.context)
        await prefill_rate(engine, prompts[:1])
        attention = 2 * workload.context * config.hidden_size * len(span)
        yield {"prefill": await prefill_rate(engine, prompts[1:]), "prefill_work": 2 * weights + attention}
        # The prompts are cached now, so all the sequences decode from the start.
        rates = [await decode_rate(engine, prompts, workload.reply) for _ in range(workload.rounds)]
        kv_bytes = (workload.context + workload.reply / 2) * token_bytes
        yield {
            "dense_many": statistics.median(rates),
            "dense_many_work": weight_bytes / len(prompts) + kv_bytes,
        }
        # Last, since the profiler slows every later launch.
        await compute.wait_idle()
        _profile(runner, folder / "profile.txt", "unquantised")


async def packed(workload: Workload, folder: Path) -> _Figures:
    model, compute = workload.model(ggml_format("Q4_K")), ComputeThread(None, _STEP_SECONDS)
    runner = workload.runner(model, range(model.num_blocks), 1)
    async with workload.engine(model, LocalRouter(runner, compute, workload.step_tokens), compute) as engine:
        yield {"packed_1": await workload.single_rate(engine)}
        await compute.wait_idle()
        _profile(runner, folder / "profile.txt", "Q4_K")


async def spans(workload: Workload, _: Path) -> _Figures:
    model, compute = workload.model(), ComputeThread(None, _STEP_SECONDS)
    async with two_spans(workload) as router, workload.engine(model, router, compute) as engine:
        yield {"spans_1": await workload.single_rate(engine)}


async def plain_transformers(workload: Workload, _: Path) -> _Figures:
    """Its own forward pass with SDPA and its default cache, uncompiled."""
    device, dtype = workload.placement.device, workload.placement.dtype
    with device:
        config = transformers.AutoConfig.for_model(**workload.config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    @torch.inference_mode()
    def rate(sequences: int, length: int) -> float:
        cache, ids = (
            transformers.DynamicCache(config=config),
            torch.tensor(workload.prompts(sequences, length)),
        )
        step = functools.partial(model, past_key_values=cache, logits_to_keep=1)
        for chunk in ids.to(device).split(256, 1):
            tokens = step(chunk).logits.argmax(-1)
        started = wait_for(device)
        for _ in range(workload.reply):
            tokens = step(tokens).logits.argmax(-1)
        return sequences * workload.reply / (wait_for(device) - started)

    yield {"transformers_1": max(rate(1, workload.short_prompt) for _ in range(2))}
    yield {"transformers_many": rate(workload.sequences, workload.context)}


def _block_weights(model: TracedModel) -> int:
    return sum(each.numel() for each in model.skeleton.get_submodule(model.trace.layers_path).parameters())


def _profile(runner: ModelRunner, path: Path, title: str) -> None:
    """One decoding step of one sequence through the blocks, by kernel. The profiler needs the main thread."""
    hidden, on_card = torch.randn(1, runner.hidden_size), runner.placement.device.type == "cuda"
    with torch.profiler.profile() as profile:
        runner.run([StepInput(1, [Row(0, 0, 1, 1)], hidden)], runner.span)[0].hidden.cpu()
    runner.release(1)
    order = "self_device_time_total" if on_card else "self_cpu_time_total"
    _append(path, f"{title}\n{profile.key_averages().table(order, row_limit=25, max_name_column_width=80)}")


async def _main(name: str, device: str, blocks: str, folder: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(relativeCreated)6d ms {name}: %(message)s")
    if device == "cpu":
        adapt_interpreter()
    stage = {"limits": limits, "dense": dense, "packed": packed, "spans": spans}.get(name, plain_transformers)
    async for figures in stage(Workload.on(device, int(blocks)), Path(folder)):
        _append(
            Path(folder, "results.jsonl"),
            json.dumps(figures | {f"{name}, kernels left out": KERNELS.left_out}),
        )


def _append(path: Path, text: str) -> None:
    with path.open("a") as file:
        print(text, file=file)


if __name__ == "__main__":
    uvloop.run(_main(*sys.argv[1:]))
