"""One label for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hushgrad._cli.files import InputError
from hushgrad._cli.finetune.tasks.classification import Classification
from hushgrad._cli.finetune.tasks.task import Item, Row
from hushgrad._core.extras import require

_LARGEST_SIDE_RATIO = 50  # a processor scales the short side up, and the long one with it


class Images(Classification):
    """An item holds its image's path, and `collate` reads the image, so that a large folder needs no memory."""

    title = "classification of images"
    auto_model = "AutoModelForImageClassification"
    peft_type = None
    pipeline = "image-classification"

    def item(self, row: Row) -> tuple[Item, int]:
        _opened(row["image"])  # a bad file must stop the run before it starts
        return {"image": str(row["image"]), "label": self.target(row.get("label"))}, 0

    def made_up(self, length: int) -> Item:
        return {"image": "", "label": self.target(None)}

    def collate(self, items: Sequence[Item]) -> Item:
        images = [_opened(item["image"]) if item["image"] else _made_up_image() for item in items]
        pixels: Tensor = self.tokenizer(images, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels, "label": torch.stack([item["label"] for item in items])}


def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", extra="finetune", purpose="Reading images")


def _made_up_image() -> Any:
    return _pillow("Image").radial_gradient("L").convert("RGB")


def _opened(path: Path | str) -> Any:
    """The image as `transformers.pipeline` reads it: upright, and in RGB."""
    pillow = _pillow("Image")
    try:
        with pillow.open(path) as image:
            if image.mode in ("I", "F") or image.mode.startswith("I;"):
                raise InputError("has more than 8 bits a pixel, which RGB would cut off. Save it with 8.")
            if max(image.size) > _LARGEST_SIDE_RATIO * min(image.size):
                raise InputError(f"is over {_LARGEST_SIDE_RATIO} times as long as it is wide. Crop it.")
            return _pillow("ImageOps").exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"is not an image that can be read ({cause}). Mend it, or remove it.") from None
