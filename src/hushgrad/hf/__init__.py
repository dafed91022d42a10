"""`transformers.Trainer` with differential privacy, built on `PrivateTrainer`'s step."""

from hushgrad._core.extras import require_version as _require

_require("transformers", extra="hf", purpose="hushgrad.hf")
_require("accelerate", extra="hf", purpose="hushgrad.hf")

from hushgrad.hf._trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]
