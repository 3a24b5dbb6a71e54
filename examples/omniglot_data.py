"""Reads Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) as 28 x 28 images with the ink high."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

FOLDERS = {"train": "images_background", "test": "images_evaluation"}


def load_omniglot(path: Path):
    """Maps "train" and "test" to images, `[n, 1, 28, 28]` in [0, 1], and their characters' labels.

    `path` is a folder that holds `images_background` and `images_evaluation`, or an .npz file with
    the arrays `images` (uint8, n x 28 x 28), `label` and `split` ("train" or "test").
    """
    read = _read_folders if path.is_dir() else _read_arrays
    return {
        split: (torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long())
        for split, (images, labels) in read(path).items()
    }


def _read_arrays(path):
    with np.load(path) as file:
        if missing := {"images", "label", "split"} - set(file):
            raise ValueError(f"{path} lacks the arrays {sorted(missing)}")
        images, labels, splits = file["images"], file["label"], file["split"]
    if images.dtype != np.uint8 or images.shape[1:] != (28, 28):
        raise ValueError(
            f"the images must be uint8, n x 28 x 28, not {images.dtype} {images.shape}"
        )
    if missing := FOLDERS.keys() - set(splits):
        raise ValueError(f"{path} has no images in the splits {sorted(missing)}")
    return {split: (images[splits == split], labels[splits == split]) for split in FOLDERS}


def _read_folders(root):
    splits = {}
    for split, folder in FOLDERS.items():
        # Hidden files, such as those that macOS adds to archives, are not drawings.
        files = sorted(root.glob(f"**/{folder}/*/*/[!.]*.png"))
        if not files:
            raise ValueError(f"{root} holds no {folder}/<alphabet>/<character>/*.png")
        _, labels = np.unique([file.parts[-3:-1] for file in files], axis=0, return_inverse=True)
        splits[split] = np.stack([_read_image(file) for file in files]), labels.ravel()
    return splits


def _read_image(file):
    with Image.open(file) as image:
        return 255 - np.asarray(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS))
