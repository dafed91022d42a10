"""Small notes that stay on this machine, in the user's folder for programs' state. They hold no private data."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any


def path(kind: str, name: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "hushgrad", kind, f"{name}.json")


def write(kind: str, name: str, content: Any) -> None:
    """Store a note atomically. Errors are ignored: a home folder that cannot be written to must not end a run."""
    file = path(kind, name)
    draft = file.with_suffix(f".{secrets.token_hex(4)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(content), encoding="utf-8")
        draft.replace(file)


def read(kind: str, name: str) -> Any:
    """Return the content of a note, or None if there is no such note."""
    with suppress(OSError, ValueError):
        return json.loads(path(kind, name).read_bytes())
    return None
