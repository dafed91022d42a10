"""Fine-tune a pretrained classifier privately with LoRA, through the Hugging Face Trainer.

    python examples/trainer_lora.py --data train.csv --eval-data test.csv --labels bad good --output run

One row is the unit of privacy. Interrupt it at any time: the same command resumes from the last checkpoint
in --output. It also runs under torchrun.
"""

import argparse
import time
from pathlib import Path

import torch
from _shared import InputError, load_pretrained, positive, read_labelled, run, tokenize
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

import hushgrad.hf


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, help="a CSV file with a header")
    add("--eval-data", required=True, help="a held-out file; its accuracy is outside the guarantee")
    add("--labels", required=True, nargs="+", help="the label names")
    add("--output", required=True, type=Path, help="a folder for the checkpoints, the adapter and the report")
    add("--text-column", default="text", help="default: text")
    add("--label-column", default="label", help="default: label")
    add("--encoding", help="of the files (default: UTF-8)")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a folder")
    add("--rank", type=positive(int), default=8, help="of the adapters")
    add("--epsilon", type=positive(float), default=8.0)
    add("--delta", type=positive(float), default=1e-5)
    add("--epochs", type=positive(float), default=1)
    add("--micro-batch-size", type=positive(int), default=16)
    add("--accumulation", type=positive(int), default=16, help="micro-batches in a step, on each process")
    add("--max-length", type=positive(int), default=128, help="in tokens")
    add("--lr", type=positive(float), default=1e-2)
    add("--save-every", type=positive(int), default=5, metavar="STEPS")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")
    args = parser.parse_args(argv)
    if not 2 <= len(args.labels) == len(set(args.labels)):
        parser.error("--labels needs two or more names, all different")
    return args


def read_examples(path, tokenizer, args):
    rows = read_labelled(path, args)
    if stray := next((row for row in rows if row.label not in args.labels), None):
        raise InputError(
            f"{path}: line {stray.line} has the label {stray.label!r}, not one of {args.labels}."
        )
    encoded = tokenize(tokenizer, [row.text for row in rows], args.max_length)
    items = [
        {"input_ids": ids, "label": args.labels.index(row.label)}
        for ids, row in zip(encoded, rows, strict=True)
    ]
    # A batch keeps the dataset's order, so each micro-batch gets texts of like length, and little padding.
    return sorted(items, key=lambda item: len(item["input_ids"]))


def build_model(args, tokenizer):
    # Fixes the first weights, so that a resumed run has the same frozen ones. It has no bearing on the noise.
    torch.manual_seed(0)
    model = load_pretrained(
        AutoModelForSequenceClassification,
        args.model,
        id2label=dict(enumerate(args.labels)),
        label2id={name: index for index, name in enumerate(args.labels)},
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )
    config = LoraConfig(
        task_type="SEQ_CLS", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear"
    )
    return get_peft_model(model, config)


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(1) == evaluation.label_ids).mean()}


def main(argv=None):
    args = parse_arguments(argv)
    tokenizer = load_pretrained(AutoTokenizer, args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    train, held_out = (read_examples(path, tokenizer, args) for path in (args.data, args.eval_data))
    trainer = hushgrad.hf.Trainer(
        build_model(args, tokenizer),
        TrainingArguments(
            str(args.output),
            per_device_train_batch_size=args.micro_batch_size,
            per_device_eval_batch_size=args.micro_batch_size,
            gradient_accumulation_steps=args.accumulation,
            num_train_epochs=args.epochs,
            learning_rate=args.lr,
            adam_beta1=0.5,  # the usual 0.9 lags by ten steps, which is too much in a run of a few dozen
            logging_steps=args.save_every,
            save_steps=args.save_every,
            save_total_limit=2,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        compute_metrics=accuracy,
        epsilon=args.epsilon,
        delta=args.delta,
        # If every gradient is clipped, a sure answer pulls as hard as a wrong one, and the larger class wins.
        clipping=hushgrad.AdaptiveClipping(target_quantile=0.8),
        noise_seed=args.seed,
    )
    wall, cpu = time.perf_counter(), time.process_time()
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*/trainer_state.json")))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    trainer.save_model()
    score = trainer.evaluate()["eval_accuracy"]
    if trainer.is_world_process_zero():
        print(f"accuracy {score:.1%} on {len(held_out)} held-out rows")
        print(f"epsilon {trainer.epsilon():.2f} at delta {args.delta:g}")
        print(f"training took {wall:.0f} s, and {cpu:.0f} s of this process's CPU time")


if __name__ == "__main__":
    run(main)
