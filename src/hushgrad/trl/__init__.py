"""TRL's `SFTTrainer` and `DPOTrainer` with differential privacy, built on `hushgrad.hf.Trainer`."""

from hushgrad._core.extras import require_version as _require

_require("transformers", extra="trl", purpose="hushgrad.trl")
_require("trl", extra="trl", purpose="hushgrad.trl")

from hushgrad.trl._trainers import DPOTrainer, SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "SFTTrainer"]
