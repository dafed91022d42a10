"""Reads a folder of images, with a folder for each label."""

from pathlib import Path

from hushgrad._cli.files.row import InputError, Row

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx")


def read_images(folder: Path, labelled: bool) -> list[Row]:
    """A row for each image, with its path within `folder`; none if it holds no image."""
    files = [
        file
        for file in sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
        if not any(part.startswith(".") or part.lower() in _LEFT_BY_SYSTEMS for part in file.parts)
    ]
    if not any(file.suffix.lower() in _SUFFIXES for file in files):
        return []
    # Any other file in a label's folder is tried as an image, so that none is dropped silently.
    images = [file for file in files if len(file.parts) > 1 or file.suffix.lower() in _SUFFIXES]
    if labelled and (stray := next((file for file in images if len(file.parts) != 2), None)):
        raise InputError(
            f"{stray} is not directly within a label's folder. Give a folder that holds one folder of images for "
            "each label; or a table with the columns image and label."
        )
    return [
        Row(str(file), [("image", file.as_posix()), ("label", file.parent.name or None)]) for file in images
    ]
