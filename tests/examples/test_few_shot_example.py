"""The few-shot and mixture examples learn, and resume bit for bit."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves_with_path

import metaopt
from metaopt.optim import STORMAdam

EXAMPLES = Path(__file__).parents[2] / "examples"
LEARNERS = [
    name
    for name, kind in vars(metaopt).items()
    if isinstance(kind, type) and issubclass(kind, metaopt.Learner)
    if name not in ("Learner", "MetaPrompter")
]


def write_set(path, seed=0, shape=(16, 16), noise=200, classes=12):
    """Each class is a coarse pattern of its own under noise."""
    generator, label = np.random.default_rng(seed), np.arange(classes).repeat(10)
    patterns = generator.random((classes, 4, 4, *shape[2:])) < 0.5
    patterns = patterns.repeat(shape[0] // 4, 1).repeat(shape[1] // 4, 2)
    images = (255 - noise) * patterns[label] + noise * generator.random((len(label), *shape))
    np.savez(path, images=images.astype(np.uint8), label=label)
    return path


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in the temporary folder, and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *" ".join(map(str, arguments)).split()])
        importlib.import_module(example).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def few_shot(run):
    small = "--ways 2 --channels 4 --tasks 2 --test-tasks 2 --save-every 0"
    write_set("set.npz")
    return lambda *arguments: run("few_shot", "--data set.npz", small, *arguments)


def interrupt(patch, owner, name, call):
    """Raises Ctrl-C when the given call of a function has done its work."""
    original, calls = getattr(owner, name), iter(range(call - 1, -1, -1))

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if not next(calls):
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, name, interrupted)


def assert_same_state(first, second):
    states = [
        tree_leaves_with_path(torch.load(path, weights_only=True)) for path in (first, second)
    ]
    for (place, value), (other_place, other) in zip(*states, strict=True):
        assert place == other_place
        assert torch.equal(value, other) if torch.is_tensor(value) else value == other, place


def accuracies(output):
    return [float(n) for n in re.search(r"accuracy (\S+) .* and (\S+)% over", output).groups()]


def test_training_beats_the_untrained_network(few_shot):
    options = "--learner FOMAML --channels 8 --test-tasks 30 --save-every 100 --steps"
    (before, _), (after, worst) = (accuracies(few_shot(options, steps)) for steps in (0, 80))
    assert after > before + 5
    assert worst < after


@pytest.mark.parametrize("options", ["", "--variance-reduction --prototypes euclidean"])
@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_trains_the_first_layer(few_shot, name, options):
    layers = []
    for steps in (1, 2):
        few_shot("--learner", name, options, "--steps", steps, f"--checkpoint {steps}.pt")
        parts = torch.load(f"{steps}.pt", weights_only=True)["parts"]
        layers.append(parts["learner"]["bases./0/weight" if name == "MUSML" else "model.0.weight"])
    assert layers[1].isfinite().all()
    assert not torch.equal(*layers)


@pytest.mark.parametrize(
    "method",
    [
        "--learner MAML --rotations",
        "--learner Reptile --variance-reduction --inner-steps 2",
        "--learner VFML --inner-steps 2",
        "--learner MUSML",
        "--learner FOMAML --weighting SIMOL --variance-reduction",
        "--learner FOMAML --weighting PCGrad --tasks 6",
        "--learner MetaSGD --variance-reduction --prototypes cosine",
    ],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(few_shot, monkeypatch, device, method):
    options = method, "--steps 5 --device", device
    unbroken = few_shot(*options, "--checkpoint unbroken.pt")
    with monkeypatch.context() as patch:
        interrupt(patch, STORMAdam, "step", call=3)
        with pytest.raises(SystemExit, match="run the same command again"):
            few_shot(*options, "--checkpoint broken.pt")
    resumed = few_shot(*options, "--checkpoint broken.pt")
    assert "after step 2 of 5" in resumed
    assert accuracies(resumed) == accuracies(unbroken)
    assert_same_state("unbroken.pt", "broken.pt")


def test_each_weighting_gives_its_own_update(few_shot):
    estimates = set()
    for name in ("", "MGDA", "PCGrad", "CAGrad", "SIMOL"):
        options = "--learner FOMAML --tasks 6 --steps 3", name and f"--weighting {name}"
        overall, worst = accuracies(few_shot(*options, f"--checkpoint run{name}.pt"))
        assert worst <= overall
        state = torch.load(f"run{name}.pt", weights_only=True)["parts"]["optimizer"]["state"]
        estimates.add(state[0]["estimate"].norm().item())
    assert len(estimates) == 5


def test_a_crash_while_saving_leaves_the_last_checkpoint(few_shot, monkeypatch):
    def fill_the_disk(state, file, save=torch.save):
        if state["step"] < 3:
            return save(state, file)
        file.write(b"half a checkpoint")
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_the_disk)
        with pytest.raises(SystemExit, match="no space left"):
            few_shot("--steps 3")
    assert "after step 2 of 3" in few_shot("--steps 3")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--lr 0.5", r"lr was 0\.003, not 0\.5"),
        ("--steps 2", "steps was 1, not 2"),
        ("--learner FOMAML", "learner was MAML, not FOMAML"),
        ("--variance-reduction", "variance_reduction was False, not True"),
        ("--data other.npz", "data was"),
    ],
)
def test_a_checkpoint_with_other_settings_is_refused_and_kept(few_shot, change, message):
    write_set("other.npz", seed=1)
    few_shot("--steps 1 --checkpoint run.pt")
    before = Path("run.pt").read_bytes()
    with pytest.raises(SystemExit, match=message):
        few_shot("--steps 1 --checkpoint run.pt", change)
    assert Path("run.pt").read_bytes() == before


def test_moved_data_and_other_scoring_resume_and_other_settings_start_afresh(few_shot):
    few_shot("--steps 1")
    Path("set.npz").rename("moved.npz")
    assert "resuming" in few_shot("--steps 1 --data moved.npz --split valid --test-steps 1")
    assert "resuming" not in few_shot("--steps 1 --data moved.npz --seed 1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--checkpoint set.npz", "not a checkpoint"),
        ("--checkpoint weights.pt", "not a checkpoint"),
        ("--checkpoint notes.txt", "not a checkpoint"),
        ("--data notes.txt", "neither a folder nor"),
        ("--data absent", "No such file"),
        ("--shots 6", "takes 11 images of a class"),
        ("--ways 5", "too few classes"),
        ("--learner ProtoNet --inner-steps 1", "no inner steps"),
    ],
)
def test_bad_input_is_named(few_shot, options, message):
    torch.save(metaopt.models.mlp([1, 1]).state_dict(), "weights.pt")
    Path("notes.txt").write_text("hello")
    with pytest.raises(SystemExit, match=message):
        few_shot("--steps 1", options)


def test_mixture_draws_each_task_from_one_set(run):
    mixture = importlib.import_module("mixture")
    labels = np.arange(5).repeat(4)
    sets = [mixture.Split(torch.full((20, 3, 2, 2), float(k)), labels) for k in range(3)]
    tasks = [task for batch in mixture.Mixture(sets, 1, batches=60, seed=0) for task in batch]
    sources = torch.cat([torch.cat([t.support_x, t.query_x], 1).unique() for t in tasks])
    assert len(sources) == len(tasks) == 120
    assert sources.long().bincount().min() > 25


def test_mixture_scores_a_set_that_it_has_not_trained_on(run):
    write_set("grey.npz", classes=15, noise=50)
    write_set("colour.npz", classes=15, noise=50, shape=(20, 20, 3))
    write_set("noise.npz", classes=15, noise=255)
    options = "--data grey.npz colour.npz --steps 2 --shots 1 --channels 4 --test-tasks 4"
    alone, with_unseen = (run("mixture", options, more) for more in ("", "--unseen noise.npz"))
    assert "resuming" not in alone
    assert with_unseen.count("after step 2 of 2") == 3  # so the further set had no part in training

    header, *rows = (line.split(" | ") for line in re.findall(r"^\| (.*) \|", with_unseen, re.M))
    assert header[2:] == ["grey", "colour", "noise (unseen)"]
    assert [row[0] for row in rows] == ["ProtoNet", "MAML", "MUSML"]
    for row in rows:
        grey, colour, noise = (float(cell.split()[0]) for cell in row[2:])
        assert min(grey, colour) > 70 > 40 > noise
    assert Path("outputs/mixture.png").stat().st_size

    with pytest.raises(SystemExit, match="each set must be given once"):
        run("mixture", options, "--unseen grey.npz")
