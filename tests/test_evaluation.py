import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt import metrics
from tests.helpers import assert_equal, nothing_changes, random_batch, random_tasks, small_mlp


def test_scores_are_each_tasks_own_in_eval_mode(device, capsys):
    model = nn.Sequential(small_mlp(), nn.Dropout()).to(device)
    learner = metaopt.Reptile(model, F.mse_loss)
    ragged = metaopt.Tasks.from_list([random_batch(rows=rows) * 2 for rows in (2, 5)])
    batches = [random_tasks(count=18), ragged]
    with nothing_changes(learner):
        result = metaopt.evaluate(learner, batches, metrics.mse)
    assert "2/2" in capsys.readouterr().err
    assert model.training

    tasks = [task.to(device) for batch in batches for task in batch]
    expected = torch.tensor(
        [F.mse_loss(learner.eval().predict(task), task.query_y) for task in tasks]
    )
    assert_equal(result.per_task, expected, 1e-12)
    assert result.mean == pytest.approx(expected.mean().item())
    assert result.ci95 == pytest.approx(1.96 * scipy.stats.sem(expected.numpy()))
    assert result.worst(0.1) == pytest.approx(expected.sort().values[-2:].mean().item())


@pytest.mark.parametrize(
    ("metric", "options", "direction"),
    [
        (F.l1_loss, {}, False),
        (nn.HuberLoss(), {}, False),
        (metrics.Metric(F.l1_loss, higher_is_better=True), {}, True),
        (lambda out, y: 1.0, {"higher_is_better": True}, True),
        (lambda out, y: 1.0, {}, None),
    ],
)
def test_the_direction_is_known_or_asked_for(metric, options, direction):
    learner = metaopt.Reptile(small_mlp(), F.mse_loss)
    result = metaopt.evaluate(learner, random_tasks(), metric, progress=False, **options)
    if direction is None:
        with pytest.raises(ValueError, match="higher_is_better"):
            result.worst()
    else:
        assert result.worst(0.25) == (min if direction else max)(result.per_task.tolist())


def test_metrics():
    logits, labels = torch.tensor([[1.0, 0], [0, 1], [0, 1], [0, 1]]), torch.tensor([0, 1, 1, 0])
    assert metrics.accuracy(logits, labels) == 0.75
    for metric, output in ((metrics.accuracy, logits), (metrics.mse, logits[:, 0])):
        with pytest.raises(ValueError, match="shape"):
            metric(output, labels[:, None])


@pytest.mark.parametrize(
    ("batches", "metric", "message"),
    [([], F.mse_loss, "empty"), ([random_tasks()], torch.sub, "one number")],
)
def test_bad_input_names_its_cause(batches, metric, message):
    learner = metaopt.Reptile(small_mlp(), F.mse_loss)
    with pytest.raises(ValueError, match=message):
        metaopt.evaluate(learner, batches, metric, progress=False)
    assert learner.training


def test_a_model_or_a_metric_s_name_is_refused_by_name():
    model = small_mlp()
    with pytest.raises(TypeError, match=r"needs a learner.* not a Sequential"):
        metaopt.evaluate(model, random_tasks(), F.mse_loss)
    with pytest.raises(TypeError, match=r"metaopt\.metrics\.accuracy, not 'accuracy'"):
        metaopt.evaluate(metaopt.MAML(model, F.mse_loss), random_tasks(), "accuracy")


def test_accuracy_leaves_out_padding_and_shows_divergence():
    logits, y = torch.eye(4), torch.tensor([0, 1, 0, -100])
    logits[3] = torch.nan
    assert metrics.accuracy(logits, y) == pytest.approx(2 / 3)
    logits[0, 1] = torch.nan
    assert metrics.accuracy(logits, y).isnan()
