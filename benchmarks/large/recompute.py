"""The memory and time of a step on a checkpointed Llama: ordinary, private, and private with `recompute=True`.

    python benchmarks/large/recompute.py [--ranks 2]

Each mode has processes of its own, and the modes take turns. With several ranks the model is under FSDP2, and each rank
has a whole batch. Memory is the most that torch's allocator holds at once above the weights, by its profiler, on the
worst rank: in a later step, and in the first, which also runs the checks. SGD keeps the optimizer out of both figures.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import hushgrad

MODES = ("ordinary", "private", "recompute", "per-layer")


def loss_fn(model, tokens):
    return hushgrad.losses.causal_lm(model(tokens, use_cache=False).logits, tokens)


def llama(args):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config).train()
    model.activation_checkpointing_enable()
    if args.ranks > 1:
        mesh = init_device_mesh("cpu", (args.ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model


def stepper(mode, args):
    model = llama(args)
    tokens = torch.randint(args.vocabulary, (args.batch * args.ranks, args.tokens))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    if mode != "ordinary":
        bounds = hushgrad.PerLayerClipping([0.1 for _ in model.parameters()])
        trainer = hushgrad.PrivateTrainer(
            *(model, optimizer, list(tokens), loss_fn),
            batch_size=len(tokens),
            steps=1000,
            noise_multiplier=1.0,
            clipping=bounds if mode == "per-layer" else hushgrad.FixedClipping(1.0),
            recompute=mode != "private",
        )

    def step():
        if mode == "ordinary":
            loss_fn(model, tokens[: args.batch]).mean().backward()
            optimizer.step()
        else:
            trainer.step()
            assert trainer.fallback_reason is None
        optimizer.zero_grad()

    return step


def peak_bytes(step):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def serve(mode, args, rank, store, pipe):
    torch.set_num_threads(1)
    if args.ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.ranks)
    step = stepper(mode, args)
    while measure := pipe.recv():
        pipe.send(measure(step))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "ranks": 1,
        "layers": 16,
        "batch": 8,
        "tokens": 256,
        "vocabulary": 2048,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--modes", nargs="+", choices=MODES[1:], default=MODES[1:])
    parser.add_argument("--skip-memory", action="store_true")
    args, context = parser.parse_args(), multiprocessing.get_context("fork")
    pipes = {mode: [] for mode in ("ordinary", *args.modes)}

    def worst(mode, measure):
        for pipe in pipes[mode]:
            pipe.send(measure)
        return max(pipe.recv() for pipe in pipes[mode])

    with tempfile.TemporaryDirectory() as folder:
        for mode, rank in itertools.product(pipes, range(args.ranks)):
            ours, theirs = context.Pipe()
            context.Process(
                target=serve, args=(mode, args, rank, f"{folder}/{mode}", theirs), daemon=True
            ).start()
            theirs.close()
            pipes[mode].append(ours)
        if args.skip_memory:
            for mode in pipes:
                worst(mode, seconds)
        else:
            peaks = {mode: [worst(mode, peak_bytes) for _ in range(2)] for mode in pipes}
            for mode, (first, later) in peaks.items():
                base = peaks["ordinary"][1]
                print(
                    f"{mode:<10} {later / 2**20:6.0f} MiB  {later / base:.2f}x  first step {first / base:.2f}x"
                )
        rounds = [{mode: worst(mode, seconds) for mode in pipes} for _ in range(args.rounds)]
        for mode in pipes if rounds else ():
            ratios = sorted(seconds_of[mode] / seconds_of["ordinary"] for seconds_of in rounds)
            time_taken, spread = (
                statistics.median(seconds_of[mode] for seconds_of in rounds),
                f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
            )
            print(f"{mode:<10} {time_taken:6.2f} s    {statistics.median(ratios):.2f}x  ({spread})")


if __name__ == "__main__":
    main()
