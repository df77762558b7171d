"""More of the stock client than `benchmarks/stock/run.py` uses. Runs in `.venv-stock`."""

import json

import torch

from benchmarks.stock.run import load_client, main


def calls(args):
    model, ids = load_client(args), torch.tensor(json.loads(args.prompts))
    options = {"max_new_tokens": args.tokens, "do_sample": False}
    blocks, width = model.transformer.h, model.config.hidden_size

    def resumed():
        with model.inference_session(max_length=ids.shape[1] + 2 * args.tokens):
            return torch.cat([model.generate(ids[:1], **options), model.generate(None, **options)], dim=1)

    def step(max_length, prompts=None):
        with blocks.inference_session(max_length=max_length) as session:
            return session.step(torch.ones(1, 1, width), prompts)

    def backward():
        from hivemind.moe.client.remote_expert_worker import RemoteExpertWorker
        from petals.client.sequential_autograd import sequential_backward

        states, manager = torch.ones(1, 1, width), blocks.sequence_manager
        spans = manager.make_sequence(mode="max_throughput")
        call = sequential_backward([states.clone()], [states] * len(spans), torch.empty(0), spans, manager)
        return RemoteExpertWorker.run_coroutine(call)

    cases = {
        "batch": lambda: model.generate(ids, **options),
        "beams": lambda: model.generate(ids[:1], num_beams=3, num_return_sequences=3, **options),
        "resumed": resumed,
        "forward": lambda: model(ids),
        # Large enough for the client to stream it.
        "long forward": lambda: blocks(torch.ones(1, 2048, width)),
        "backward": backward,
        "deep prompts": lambda: step(8, torch.ones(len(blocks), 1, 1, width)),
        "too long": lambda: step(10**9),
    }
    results = {}
    for name, case in cases.items():
        try:
            with torch.no_grad():
                results[name] = case().tolist()
        except Exception as error:
            results[name] = str(error)
        if name == "resumed":
            # From here on the first error is the one that is wanted.
            blocks.sequence_manager.config.max_retries = 1
    print("result", json.dumps(results), flush=True)


def prefixes(args):
    from petals import AutoDistributedConfig

    found = {name: AutoDistributedConfig.from_pretrained(name).dht_prefix for name in args.model.split(",")}
    print("result", json.dumps(found), flush=True)


main({"calls": calls, "prefixes": prefixes})
