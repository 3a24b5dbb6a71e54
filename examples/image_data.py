"""Reads an image set into training, validation and test classes. A set is one of:

- An .npz file with the arrays `images` (uint8, n x height x width, with or without a last axis of
  colours), `label` and, optionally, `split` ("train", "valid" or "test" for each image).
- A folder of class folders, which may lie under `train`, `valid` (or `val`) and `test`.
- A folder that holds Omniglot's `images_background` and `images_evaluation` (Lake, Salakhutdinov
  and Tenenbaum, 2015). These are read as 28 x 28 grey images with the ink high.

Where the set has no validation or test classes, some of its training classes are held out.
"""

import hashlib
import math
import os
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from metaopt.data import Episodes, split_classes

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
OMNIGLOT_SPLITS = {"images_background": "train", "images_evaluation": "test"}
HELD_OUT = {"test": 0.2, "valid": 0.1}
SCORED_QUERIES = 5
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}


class Split(NamedTuple):
    images: Tensor
    """`[n, channels, size, size]`, in [0, 1]."""
    labels: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        return np.unique(self.labels)

    def take(self, chosen: np.ndarray) -> "Split":
        return Split(self.images[torch.from_numpy(chosen)], self.labels[chosen])

    def with_rotations(self) -> "Split":
        """Each quarter turn of a class counts as a new class."""
        _, numbers = np.unique(self.labels, return_inverse=True)
        return Split(
            torch.cat([self.images.rot90(turn, (2, 3)) for turn in range(4)]),
            np.concatenate([4 * numbers + turn for turn in range(4)]),
        )

    def scored_tasks(self, ways: int, shots: int, count: int) -> Episodes:
        """The same tasks for every method, with five queries of each class."""
        self.check_class_sizes(shots + SCORED_QUERIES)
        per_batch = math.gcd(count, 10)
        return Episodes(*self, ways, shots, SCORED_QUERIES, per_batch, count // per_batch, seed=1)

    def check_class_sizes(self, least: int) -> None:
        classes, sizes = np.unique(self.labels, return_counts=True)
        if small := classes[sizes < least].tolist():
            raise ValueError(
                f"a task takes {least} images of a class, for its shots and queries, but "
                f"{len(small)} classes have fewer: {', '.join(map(str, small[:10]))}"
            )

    def digest(self) -> str:
        contents = hashlib.sha256(self.images.contiguous().numpy())
        contents.update(np.unique(self.labels, return_inverse=True)[1])
        return contents.hexdigest()[:16]


def load_images(path: Path, ways: int, size: int | None = None) -> dict[str, Split]:
    """Maps "train", "valid" and "test" to images of at least `ways` classes each.

    Images are cropped to a central square and scaled to `size`. By default, arrays keep their
    shorter side, and files are scaled to 32.
    """
    pixels, labels, parts = _read_folder(path, size) if path.is_dir() else _read_arrays(path, size)
    images = torch.from_numpy(pixels.reshape(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)
    everything = Split(images.contiguous() / 255, labels)
    splits = {str(name): everything.take(parts == name) for name in np.unique(parts)}
    if "train" not in splits:
        raise ValueError(f"{path} has no training images, only {' and '.join(splits)}")
    for name, share in HELD_OUT.items():
        if name not in splits:
            splits["train"], splits[name] = _hold_out(splits["train"], share, ways)
    if any(len(split.classes) < ways for split in splits.values()):
        counts = ", ".join(f"{len(s.classes)} {name}" for name, s in splits.items())
        raise ValueError(
            f"{path} has too few classes ({counts}): {ways}-way tasks need {ways} in each split"
        )
    return {name: splits[name] for name in ("train", "valid", "test")}


def _hold_out(split: Split, share: float, least: int) -> tuple[Split, Split]:
    classes = split.classes
    count = max(least, round(share * len(classes)))
    if count < len(classes):
        _, classes = split_classes(classes, [len(classes) - count, count])
    is_held = np.isin(split.labels, classes)
    return split.take(~is_held), split.take(is_held)


def _read_arrays(path: Path, size: int | None) -> tuple[np.ndarray, ...]:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is neither a folder nor a complete .npz file")
    with np.load(path) as arrays:
        if missing := {"images", "label"} - set(arrays):
            raise ValueError(f"{path} lacks the arrays {sorted(missing)}")
        pixels, labels = arrays["images"], arrays["label"]
        parts = arrays.get("split", np.full(labels.shape, "train")).astype(str)
    if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[3:] not in ((), (1,), (3,)):
        raise ValueError(
            f"the images of {path} must be uint8, n x height x width or n x height x width x 3, "
            f"not {pixels.dtype} {pixels.shape}"
        )
    if not len(pixels) or not labels.shape == parts.shape == pixels.shape[:1]:
        raise ValueError(
            f"{path} has {len(pixels)} images, and needs a label and a split for each, "
            f"but those have the shapes {labels.shape} and {parts.shape}"
        )
    if unknown := set(np.char.lower(parts).tolist()) - SPLITS.keys():
        raise ValueError(f"{path} names the splits {sorted(unknown)}: use train, valid and test")
    size = size or min(pixels.shape[1:3])
    if pixels.shape[1:3] != (size, size):
        pixels = np.stack([_square(Image.fromarray(image.squeeze()), size) for image in pixels])
    parts = np.array([SPLITS[part.lower()] for part in parts])
    _check_disjoint(path, parts, labels)
    return pixels, labels, parts


def _read_folder(root: Path, size: int | None) -> tuple[np.ndarray, ...]:
    files = list(_visible_files(root))
    is_omniglot = any(OMNIGLOT_SPLITS.keys() & file.parts for file in files)
    places = _place([f for f in files if f.suffix.lower() in SUFFIXES], is_omniglot)
    if ignored := [file for file in files if file not in places]:
        print(
            f"{root}: ignored {len(ignored)} files that are not images in a class folder, "
            f"such as {ignored[0]}",
            file=sys.stderr,
        )
    if not places:
        raise ValueError(f"{root} holds no class folders with images")
    parts, labels = map(np.array, zip(*places.values(), strict=True))
    if not is_omniglot:
        _check_disjoint(root, parts, labels)
        _check_no_hidden_splits(root, labels)
    mode, size = ("L", size or 28) if is_omniglot else ("RGB", size or 32)
    progress = tqdm(places, desc="read", leave=False, disable=None)
    pixels = np.stack([_square(_read_image(root / file).convert(mode), size) for file in progress])
    return 255 - pixels if is_omniglot else pixels, labels, parts


def _visible_files(root: Path) -> Iterator[Path]:
    """Relative to the root, in an order that the file system does not affect."""
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        place = Path(folder).relative_to(root)
        yield from (place / name for name in sorted(names) if not name.startswith("."))


def _place(files: list[Path], is_omniglot: bool) -> dict[Path, tuple[str, str]]:
    """Each file's split and class. A class is the outermost folder that holds images itself."""
    names = OMNIGLOT_SPLITS if is_omniglot else SPLITS
    # A folder that holds a split holds class folders. So a class of trains is no split.
    tops = {
        file: next((top for top in file.parent.parents if top.name.lower() in names), None)
        for file in files
    }
    if not any(tops.values()):
        tops = dict.fromkeys(files, Path())
    holders = {file.parent for file in files}
    places = {}
    for file, top in tops.items():
        if top is not None and file.parent != top:
            folder = next(f for f in reversed(file.parents) if f in holders and top in f.parents)
            places[file] = names.get(top.name.lower(), "train"), folder.relative_to(top).as_posix()
    return places


def _check_disjoint(root: Path, parts: np.ndarray, labels: np.ndarray) -> None:
    first_seen: dict[str, str] = {}
    for part, label in zip(parts.tolist(), labels.tolist(), strict=True):
        if first_seen.setdefault(label, part) != part:
            raise ValueError(
                f"{root} has the class {label!r} under both {first_seen[label]} and {part}, but "
                "few-shot tests need unseen classes: give one of those parts, and it is split, "
                "or give different classes different labels"
            )


def _check_no_hidden_splits(root: Path, labels: np.ndarray) -> None:
    """Folders that divide each class's images would pass for different classes."""
    children = defaultdict(set)
    for label in map(PurePosixPath, np.unique(labels)):
        children[label.parent].add(label.name.lower())
    first, *others = children.values()
    are_copies = len(others) <= 2 and first in others
    if others and (are_copies or any(len(own & SPLITS.keys()) > 1 for own in children.values())):
        raise ValueError(
            f"the folders of {root} seem to divide each class's images, but few-shot tests need "
            "unseen classes: put each class in one folder, and the classes are split"
        )


def _read_image(file: Path) -> Image.Image:
    """As a viewer shows it: upright, in 8 bits, and white where it is transparent."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as an image: {error}") from error
    if image.mode == "F":
        raise ValueError(f"{file} has floating-point pixels, of unknown range: save it as 8 bits")
    if image.mode.startswith("I"):  # convert() would clip 16-bit values at 255
        values = np.asarray(image)
        if 0 < values.max() < 1 << 12 or values.max() >> 16:
            raise ValueError(f"{file} has integer pixels of unknown range: save it as 8 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _square(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS))
