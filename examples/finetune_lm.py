"""Fine-tune a causal language model privately on a text file, on one process or many.

    torchrun --standalone --nproc-per-node 2 examples/finetune_lm.py \\
        --data train.txt --eval-data held-out.txt --layout fsdp --lora 8 --checkpoint run

One non-blank line is the unit of privacy. For tables, chats or people as the unit, use `hushgrad finetune`.
The same command resumes from --checkpoint, under any layout and any number of processes.
"""

import argparse
import functools
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from _shared import InputError, load_pretrained, opened, positive, run, tokenize
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import hushgrad

IGNORE = -100  # the label of padding


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, help="a text file with one example on each line")
    add("--eval-data", required=True, help="held-out text; its perplexity is outside the guarantee")
    add("--eval-lines", type=positive(int), help="use only this many of its lines, evenly spaced")
    add("--encoding", help="of the files (default: UTF-8)")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--output", help="a folder to save the model or the adapter in")
    add("--layout", choices=["ddp", "fsdp"], help="under torchrun (default: ddp)")
    add("--lora", type=positive(int), metavar="RANK", help="train adapters of this rank, and not the model")
    add("--bf16", action="store_true", help="run the model under bf16 autocast; the weights stay in fp32")
    add("--epsilon", type=positive(float), default=8.0)
    add("--delta", type=positive(float), default=1e-5)
    add("--epochs", type=positive(float), default=1)
    add("--batch-size", type=positive(int), default=128, help="over all processes together")
    add("--micro-batch-size", type=positive(int), default=8, help="bounds memory; the result is the same")
    add("--max-length", type=positive(int), default=128, help="in tokens")
    add("--lr", type=positive(float), help="default: 3e-3 with --lora, and 2e-4 without")
    add("--checkpoint", type=Path, help="a folder to save to, and to resume from if it exists")
    add("--save-every", type=positive(int), default=50, metavar="STEPS")
    add("--stop-after", type=positive(int), metavar="STEP", help="save and leave after this step")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")
    args = parser.parse_args(argv)
    if args.layout and not dist.is_torchelastic_launched():
        parser.error("--layout needs torchrun")
    if args.stop_after and not args.checkpoint:
        parser.error("--stop-after needs --checkpoint")
    return args


def read_texts(path, tokenizer, args, limit=None):
    """Return the token ids of each non-blank line, or of `limit` evenly spaced ones."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".parquet"):
        raise InputError(f"{path} is not plain text. For tables and chats, use `hushgrad finetune`.")
    with opened(path, args.encoding) as file:
        texts = [line.strip() for line in file if line.strip()]
    if not texts:
        raise InputError(f"{path} has no text.")
    if limit and limit < len(texts):
        texts = [texts[index * len(texts) // limit] for index in range(limit)]
    # In order of length, the held-out batches have little padding.
    return sorted(tokenize(tokenizer, texts, args.max_length), key=len)


def collate(examples):
    """Return token ids, [batch, tokens], with IGNORE after the end of each."""
    width = max(1, *map(len, examples))
    return torch.tensor([ids + [IGNORE] * (width - len(ids)) for ids in examples])


def loss_fn(model, labels, bf16=False):
    # No token of a causal model sees the padding after it, so that needs no mask.
    with torch.autocast(labels.device.type, torch.bfloat16, enabled=bf16):
        logits = model(input_ids=labels.clamp(min=0), use_cache=False).logits
    return hushgrad.losses.causal_lm(logits, labels, ignore_index=IGNORE)


def build_model(args):
    # Fixes the adapters' first weights, and has no bearing on the noise.
    torch.manual_seed(0)
    model = load_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32)
    if not args.lora:
        return model
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora,
        lora_alpha=2 * args.lora,
        target_modules="all-linear",
        fan_in_fan_out=transposed,
    )
    return get_peft_model(model, config)


def distribute(model, strategy, device):
    if not dist.is_initialized():
        return model.to(device)
    if strategy != "fsdp":
        return nn.parallel.DistributedDataParallel(model.to(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in next((module for module in model.modules() if isinstance(module, nn.ModuleList)), []):
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@torch.no_grad()
def perplexity(model, examples, size, device):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    model.eval()
    for start in range(0, len(examples), size * ranks):
        # Under FSDP2 every rank must join every forward pass, so one with no examples runs an empty text.
        labels = collate(examples[start + rank : start + size * ranks : ranks] or [[]]).to(device)
        tokens = (labels[:, 1:] != IGNORE).sum(1)
        totals += torch.stack([(loss_fn(model, labels) * tokens).sum(), tokens.sum()])
    model.train()
    if isinstance(model, FSDPModule):
        # The root keeps its parameters gathered for a backward pass, which is not coming.
        model.reshard()
    if ranks > 1:
        dist.all_reduce(totals)
    if totals[1] == 0:
        raise InputError("--eval-data has nothing to predict. Give lines of two tokens or more.")
    return math.exp(totals[0] / totals[1])


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


def say(message):
    if is_first_rank():
        print(message, flush=True)


def finetune(args, device):
    tokenizer = load_pretrained(AutoTokenizer, args.model)
    train = read_texts(args.data, tokenizer, args)
    held_out = read_texts(args.eval_data, tokenizer, args, args.eval_lines)
    unwrapped = build_model(args)
    model = distribute(unwrapped, args.layout, device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trainer = hushgrad.PrivateTrainer(
        model,
        hushgrad.FusedAdam(trainable, lr=args.lr or (3e-3 if args.lora else 2e-4)),
        train,
        functools.partial(loss_fn, bf16=args.bf16),
        batch_size=args.batch_size,
        epochs=args.epochs,
        epsilon=args.epsilon,
        delta=args.delta,
        clipping=hushgrad.AdaptiveClipping(),
        micro_batch_size=args.micro_batch_size,
        collate_fn=collate,
        seed=args.seed,
    )
    say(f"perplexity before {perplexity(model, held_out, args.micro_batch_size, device):.2f}")
    if args.checkpoint and args.checkpoint.exists():
        trainer.load(args.checkpoint)
        say(f"resumed after step {trainer.steps_taken}")

    wall, cpu = time.perf_counter(), time.process_time()
    for _ in trainer:
        step = trainer.steps_taken
        say(f"step {step}/{trainer.total_steps}: clipping norm {trainer.max_norm:.3g}")
        leaving = step in (args.stop_after, trainer.total_steps)
        if args.checkpoint and (leaving or step % args.save_every == 0):
            trainer.save(args.checkpoint)
        if leaving:
            break
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    say(f"perplexity after {perplexity(model, held_out, args.micro_batch_size, device):.2f}")
    say(f"epsilon {trainer.epsilon():.2f} at delta {args.delta:g}")
    say(f"training took {wall:.0f} s, and {cpu:.0f} s of this process's CPU time")
    if args.output:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=options)
        if is_first_rank():
            unwrapped.save_pretrained(args.output, state_dict=weights)
            tokenizer.save_pretrained(args.output)


def main(argv=None):
    args = parse_arguments(argv)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        # torchrun keeps its store across restarts, where the dead ranks' addresses would be found.
        store, rank, ranks = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=ranks
        )
    finetune(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    run(main)
