"""The examples' loader, on folders and arrays as people really have them."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

# Four flat quadrants survive scaling and JPEG, and show any turn or flip. One is white.
PICTURE = np.kron([[0, 255], [85, 170]], np.ones((32, 32))).astype(np.uint8)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda path, ways=1, size=None: importlib.import_module("image_data").load_images(
        path, ways, size
    )


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PICTURE).save(root / name)
    return root


def classes(splits):
    return {name: split.classes.tolist() for name, split in splits.items()}


def sideways(file):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PICTURE)).save(file, exif=exif)


def with_black_under_transparency(file):
    is_clear = PICTURE == 255
    layers = np.dstack([PICTURE * ~is_clear] * 3 + [np.uint8(255) * ~is_clear])
    Image.fromarray(layers).save(file)


def in_mode(mode):
    return lambda file: Image.fromarray(PICTURE).convert(mode).save(file)


VARIANTS = {
    "UPPER.JPG": in_mode("RGB"),
    "cmyk.jpeg": in_mode("CMYK"),
    "palette.gif": in_mode("P"),
    "grey and alpha.png": in_mode("LA"),
    "phötö.v2.webp": in_mode("RGB"),
    "sideways.jpg": sideways,
    "sideways.tif": sideways,
    "transparent.png": with_black_under_transparency,
    "16 bits.png": lambda file: Image.fromarray(PICTURE * np.uint16(257)).save(file),
    "16 bits.pgm": lambda file: Image.fromarray(PICTURE * np.uint16(257)).save(file),
    "large.bmp": lambda file: Image.fromarray(PICTURE.repeat(3, 0).repeat(3, 1)).save(file),
    "wide.png": lambda file: Image.fromarray(np.pad(PICTURE, [(0,), (20,)], "edge")).save(file),
    "really a jpeg.png": lambda file: Image.fromarray(PICTURE).save(file, "JPEG"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_image_is_read_as_a_viewer_shows_it(load, tmp_path, name):
    write(tmp_path, "train/a/0.png", "valid/b/0.png", "test/c/0.png")
    VARIANTS[name](tmp_path / "train" / "a" / name)
    images = load(tmp_path, size=16)["train"].images
    assert images.shape == (2, 3, 16, 16)
    centres = torch.tensor([[0, 3], [1, 2]]).expand(2, 3, 2, 2) / 3
    torch.testing.assert_close(images[:, :, 4::8, 4::8], centres, atol=0.02, rtol=0)


def test_stray_files_change_nothing(load, tmp_path, capsys):
    clean = load(write(tmp_path, "a/0.png", "b/0.png", "c/0.png"))
    write(tmp_path, "preview.png", "a/.ipynb_checkpoints/0.png", ".Trash/d/0.png")
    (tmp_path / "__MACOSX" / "a").mkdir(parents=True)
    (tmp_path / "New folder").mkdir()
    for name in ("a/.DS_Store", "a/._0.png", "__MACOSX/a/._0.png", "b/Thumbs.db", "README.txt"):
        (tmp_path / name).write_bytes(b"no image")
    littered = load(tmp_path)
    assert classes(littered) == classes(clean)
    assert [s.digest() for s in littered.values()] == [s.digest() for s in clean.values()]
    assert "ignored 3 files" in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", ["", "unzipped/"])
def test_split_folders_are_honoured_and_a_class_includes_its_subfolders(load, tmp_path, wrapper):
    names = "Train/a/0.png", "Train/a/more/0.png", "Train/b/x/0.png", "val/c/0.png", "test/d/0.png"
    splits = load(write(tmp_path, *(wrapper + name for name in names)))
    assert classes(splits) == {"train": ["a", "b/x"], "valid": ["c"], "test": ["d"]}
    assert splits["train"].labels.tolist() == ["a", "a", "b/x"]


def test_a_class_may_have_the_name_of_a_split(load, tmp_path):
    splits = load(write(tmp_path, "bus/0.png", "car/0.png", "train/0.png"))
    assert set().union(*classes(splits).values()) == {"bus", "car", "train"}


def test_linked_class_folders_are_read(load, tmp_path):
    write(tmp_path, "set/a/0.png", "set/b/0.png", "elsewhere/0.png")
    (tmp_path / "set" / "c").symlink_to(tmp_path / "elsewhere")
    assert set().union(*classes(load(tmp_path / "set")).values()) == {"a", "b", "c"}


@pytest.mark.parametrize(("count", "expected"), [(15, [5, 5, 5]), (100, [72, 8, 20])])
def test_missing_splits_are_held_out_by_class(load, tmp_path, count, expected):
    labels = np.arange(2 * count, dtype=np.uint8) % count
    np.savez(tmp_path / "set.npz", images=np.tile(labels[:, None, None], (20, 30)), label=labels)
    splits = load(tmp_path / "set.npz", ways=5)
    assert [len(names) for names in classes(splits).values()] == expected
    assert len(set().union(*classes(splits).values())) == count
    for images, labels in splits.values():
        assert images.shape[1:] == (1, 20, 20)
        assert (255 * images[:, 0, 0, 0]).round().tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.png"], "holds no class folders"),
        (["a/0.png", "b/0.png"], "too few classes"),
        (["test/a/0.png"], "no training images"),
        (["train/a/0.png", "val/a/0.png"], "class 'a' under both train and valid"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(load, tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, *names))


@pytest.mark.parametrize("kept", [0, 60])
def test_a_damaged_image_is_named(load, tmp_path, kept):
    file = write(tmp_path, "a/cut.png") / "a" / "cut.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.png cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": None}, r"lacks the arrays \['label'\]"),
        ({"images": np.zeros((3, 16, 16))}, "must be uint8"),
        ({"images": np.zeros((3, 3, 16, 16), np.uint8)}, "height x width x 3"),
        ({"label": np.arange(2)}, "a label and a split for each"),
        ({"split": np.array(["train", "dev", "test"])}, r"splits \['dev'\]"),
        ({"label": np.arange(3).astype(object)}, "allow_pickle=False"),
    ],
)
def test_arrays_that_cannot_serve_are_refused(load, tmp_path, change, message):
    arrays = {"images": np.zeros((3, 16, 16), np.uint8), "label": np.arange(3)} | change
    np.savez(tmp_path / "set.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "set.npz")


@pytest.mark.parametrize(
    "layout", ["{part}ing/{name}/0.png", "seg_{part}/{name}/0.png", "{name}/{part}/0.png"]
)
def test_a_class_whose_images_are_divided_is_refused(layout, load, tmp_path):
    names = [layout.format(part=part, name=name) for part in ("train", "test") for name in "abcde"]
    with pytest.raises(ValueError, match="need unseen classes"):
        load(write(tmp_path, *names))


def test_arrays_that_are_split_by_rows_are_refused(load, tmp_path):
    images, split = np.zeros((10, 4, 4), np.uint8), np.repeat(["train", "test"], 5)
    np.savez(tmp_path / "set.npz", images=images, label=np.arange(10) % 5, split=split)
    with pytest.raises(ValueError, match="need unseen classes"):
        load(tmp_path / "set.npz")


def test_a_wide_type_that_holds_few_bits_is_refused(load, tmp_path):
    write(tmp_path, *(f"{name}/0.png" for name in "abc"))
    Image.fromarray(PICTURE.astype(np.uint16)).save(tmp_path / "a/1.png")
    with pytest.raises(ValueError, match="unknown range"):
        load(tmp_path)
