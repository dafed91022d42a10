"""`checkpoint.json`: everything in a checkpoint but its tensors. Reading it needs no torch."""

import json
import os
import re
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushgrad._core.errors import HushgradError, check_count, check_number
from hushgrad._core.version import __version__
from hushgrad._privacy.mechanisms import Ledger, Plan
from hushgrad._storage.checkpoint.migration import upgraded
from hushgrad._storage.checkpoint.runs import (
    checked_stamp,
    matching,
    restored_ledger,
    restored_plan,
    stored_ledger,
    stored_plan,
)

FORMAT = 3
FILE = "checkpoint.json"
FOLDER = r"tensors-[0-9a-f]{16}"
# Of the manifest, and of the tensors' index. Each is read whole. A million steps' norms and losses take 55 MiB.
_LARGEST_FILE = 1 << 27


class CheckpointError(HushgradError):
    """A checkpoint that cannot be written or read."""


@dataclass(frozen=True)
class Manifest:
    """What `checkpoint.json` holds."""

    plan: Plan
    clipping: dict[str, Any]  # the rule's name and settings
    ledger: Ledger
    bound: float  # the clipping norm
    state: Any  # of the model and the optimizer, with keys in place of tensors
    folder: str  # where the tensors are
    checksums: dict[str, int]  # the CRC-32 of each file there
    version: str = __version__
    date: str | None = None
    weights_sha256: str | None = None


def _stored(manifest: Manifest) -> dict[str, Any]:
    return {
        "plan": stored_plan(manifest.plan),
        "clipping": manifest.clipping,
        "ledger": stored_ledger(manifest.ledger),
        "bound": manifest.bound,
        "state": manifest.state,
        "folder": manifest.folder,
        "checksums": manifest.checksums,
        "version": manifest.version,
        "date": manifest.date,
        "weights_sha256": manifest.weights_sha256,
    }


def _restored(content: dict[str, Any]) -> Manifest:
    return Manifest(
        restored_plan(content["plan"]),
        content["clipping"],
        restored_ledger(content["ledger"]),
        check_number("bound", content["bound"]),
        dict(content["state"]),
        content["folder"],
        content["checksums"],
        matching("version", content["version"], r"[0-9A-Za-z.+!-]{1,64}"),  # it goes into Markdown
        *checked_stamp(content),
    )


def _checked(manifest: Manifest) -> Manifest:
    """Raise as for damage if the account was edited so that it would be misread. The checksum finds only accidents."""
    plan, ledger = manifest.plan, manifest.ledger
    if not re.fullmatch(FOLDER, manifest.folder):
        raise ValueError(f"{manifest.folder!r:.80} is not the name of a folder of tensors")
    for name in manifest.checksums:
        if re.search(r"[/\\]", name):
            raise ValueError(f"{name!r:.80} is not the name of a file in its folder of tensors")
    edges = [0, *ledger.restarts, ledger.steps]
    rounds = ledger.rounds_at(ledger.steps, plan.groups)
    if edges != sorted(edges) or rounds != ledger.steps - ledger.prepaid_steps:
        raise ValueError(f"its phases do not pay for its {ledger.steps} steps")
    _require_agreement(plan, ledger)
    return manifest


def _require_agreement(plan: Plan, ledger: Ledger) -> None:
    """Raise unless the plan could have left this ledger."""
    if ledger.steps > check_count("steps", plan.steps):
        raise ValueError(f"it holds {ledger.steps} steps, and its plan only {plan.steps}")
    sigma, rate = plan.noise_multiplier, plan.mechanism.sample_rate
    # With a target, a resumed run may have raised its noise since.
    may_be_less = bool(plan.is_correlated or plan.earlier) and plan.target_epsilon is not None
    for phase in ledger.phases:
        is_planned = phase.noise_multiplier == sigma or (may_be_less and phase.noise_multiplier < sigma)
        if not is_planned or phase.sample_rate != rate:
            raise ValueError(
                f"it holds steps of noise {phase.noise_multiplier} and rate {phase.sample_rate}, and its "
                f"plan has {sigma} and {rate}"
            )


def write(path: Path, manifest: Manifest) -> None:
    """Write the manifest atomically. The rename is the moment at which the new checkpoint replaces the old one."""
    content = _stored(manifest)
    draft = path / manifest.folder / FILE
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "checksum": _checksum(content), **content}, file)
        file.flush()
        os.fsync(file.fileno())
    require_readable_size(draft)
    _sync_folder(path / manifest.folder)
    draft.replace(path / FILE)
    _sync_folder(path)


def require_readable_size(file: Path, allowed: int = 0) -> None:
    """Refuse a file that is too large to read whole. The limit is raised to `allowed` bytes, if that is more."""
    if size_of(file) > (limit := max(_LARGEST_FILE, allowed)):
        raise CheckpointError(
            f"{file} is larger than the {limit >> 20} MiB that a checkpoint allows it. If it is being saved, "
            "keep long lists in tensors; if it is being loaded, use another copy."
        )


def size_of(file: Path) -> int:
    """Return a file's size, and refuse a pipe or a device, whose reading might never end."""
    if not stat.S_ISREG((found := file.stat()).st_mode):
        raise OSError(f"{file.name} is not a regular file")
    return found.st_size


def read(path: Path) -> Manifest:
    try:
        require_readable_size(path / FILE)
        content = json.loads((path / FILE).read_text(encoding="utf-8"))
        if content["format"] > FORMAT:
            raise CheckpointError(
                f"The checkpoint in {path} has format {content['format']}, and this hushgrad reads up to "
                f"{FORMAT}. Upgrade hushgrad."
            )
        version = content.pop("format")
        if content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum does not match")
        return _checked(_restored(upgraded(content, version)))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"{path} holds no {FILE}. Give a folder that trainer.save() wrote.") from None
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise damaged(path, f"{FILE} cannot be read ({error})") from error


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {path} is truncated or damaged: {cause}. Use another copy of it."
    )


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
