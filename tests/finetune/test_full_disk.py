"""A full disk gives one line, and the same command works once there is room."""

import errno
import os
from pathlib import Path

import transformers
from support.command import CHAT, QUICK


def test_a_full_disk_blocks_no_rerun(hushgrad, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    steps = [
        (f"{CHAT} {QUICK}", transformers.PreTrainedTokenizerBase, "save_pretrained", "out/README.md"),
        ("generate --model out --output a.jsonl --samples 1", os, "fsync", "a.jsonl"),
    ]
    for line, owner, name, result in steps:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, full)
            status, _, err = hushgrad(line)
        assert status == 2 and "No space left" in err.splitlines()[-1] and not Path(result).exists()
        assert hushgrad(line)[0] == 0 and Path(result).exists()
