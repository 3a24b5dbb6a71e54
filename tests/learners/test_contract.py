"""One table of learners, through every engine and setting, against the float64 oracle."""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.ops.minibatch import draw_minibatches
from tests import oracles
from tests.helpers import ENGINES, assert_equal, nothing_changes, small_mlp
from tests.learners import oracle

STEPS, RATE, LAM, TOLERANCE = 2, 0.1, 8.0, 1e-9
HEAD = "4"


class Entry(NamedTuple):
    make: object
    rule: object
    has_kernel: bool = True


def protonet(model, loss_fn, inner_lr, inner_steps, **options):
    return metaopt.ProtoNet(model, inner_lr=inner_lr, **options)


LEARNERS = {
    "Reptile": Entry(metaopt.Reptile, oracle.reptile),
    "FOMAML": Entry(metaopt.FOMAML, oracle.fomaml),
    "MAML": Entry(metaopt.MAML, oracle.maml),
    "ANIL": Entry(partial(metaopt.ANIL, head=HEAD), oracle.maml),
    "BMG kl": Entry(
        partial(metaopt.BMG, target_steps=2, matching="kl"),
        partial(oracle.bmg, target_steps=2, matching="kl"),
    ),
    "BMG l2": Entry(
        partial(metaopt.BMG, target_steps=3, matching="l2"),
        partial(oracle.bmg, target_steps=3, matching="l2"),
    ),
    "MetaSGD": Entry(metaopt.MetaSGD, oracle.maml),
    "MetaCurvature": Entry(metaopt.MetaCurvature, oracle.maml),
    "IMAML": Entry(partial(metaopt.IMAML, lam=LAM, cg_steps=16), partial(oracle.imaml, lam=LAM)),
    "MinibatchProx": Entry(
        partial(metaopt.MinibatchProx, lam=LAM), partial(oracle.minibatch_prox, lam=LAM)
    ),
    "VFML": Entry(partial(metaopt.VFML, mix=0.25, gamma=0.4), partial(oracle.vfml, mix=0.25)),
    "ProtoNet": Entry(protonet, oracle.fomaml, has_kernel=False),
}
SETTINGS = ["plain", "regression", "mini-batches", "own rates", "frozen", "uneven", "inputs"]
GENERAL_SETTINGS = ["momentum", "adam", "readout", "batch norm"]
LOW_RANK_SETTINGS = ["mini-batches", "own rates", "frozen", "uneven", "readout", "batch norm"]
# With these step rules, the kernel differentiates only what adapts.
ALL_MUST_ADAPT = ("IMAML", "MinibatchProx", "VFML")


def cases(settings):
    for name, entry in LEARNERS.items():
        for setting in settings:
            is_fused = entry.has_kernel and setting in SETTINGS
            is_fused &= not (name in ALL_MUST_ADAPT and setting in ("own rates", "inputs"))
            if (name, setting) != ("ProtoNet", "regression"):
                yield from ((name, setting, engine) for engine in ENGINES[: 2 + is_fused])


def low_rank_cases(settings):
    return [
        (name, own, "low-rank")
        for name in ("Reptile", "FOMAML", "MAML", "ProtoNet")
        for own in settings
    ]


class Problem:
    """A learner with its tasks, and what the oracle makes of them."""

    def __init__(self, name, setting, engine, device):
        self.name, self.setting, self.device, self.calls = name, setting, device, 0
        self.model = small_mlp(device, widths=(3, 4, 3, 2))
        self.loss_fn = F.mse_loss if setting == "regression" else F.cross_entropy
        self.rates = {key: RATE for key, _ in self.model.named_parameters()}
        options = {"inner_lr": RATE, "inner_steps": STEPS, "engine": engine}
        if setting in ("mini-batches", "inputs"):
            options["inner_batch_size"] = 5
        if setting == "own rates":
            options["inner_lr"] = {"2": 0.2, "4.*": 0.05, "2.bias": 0}
            self.rates = {"2.weight": 0.2, "4.weight": 0.05, "4.bias": 0.05}
        elif setting == "frozen":
            self.model[0].requires_grad_(False)
            self.model[4].bias.requires_grad_(False)
        elif setting in ("momentum", "adam"):
            adam = metaopt.InnerAdam(eps=oracle.ADAM_EPS)
            options["inner_optimizer"] = adam if setting == "adam" else setting
        elif setting == "readout":
            options["readout"] = metaopt.nn.PrototypeHead(learn_scale=True).to(
                device, torch.float64
            )
        elif setting == "batch norm":
            self.model[1] = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()).to(device, torch.float64)
            self.rates = {key: RATE for key, _ in self.model.named_parameters()}
        if name == "ANIL":
            self.rates = {key: rate for key, rate in self.rates.items() if key.startswith(HEAD)}
        self.learner = LEARNERS[name].make(self.model, self.loss_fn, **options)
        for factor in getattr(self.learner, "factors", {}).values():
            factor.data += 0.05 * torch.randn_like(factor)
        self.twin, self.shared, self.last = copy.deepcopy(self.model), None, None

    def draw(self):
        def examples(rows):
            x = torch.randn(rows, 3, dtype=torch.float64, device=self.device)
            x.requires_grad_(self.setting == "inputs")
            labels = torch.arange(rows, device=self.device) % 2
            return x, x[:, :2].detach().sin() if self.setting == "regression" else labels

        sizes = [(6, 4), (5, 3), (6, 4)] if self.setting == "uneven" else [(6, 4)] * 3
        self.items = [(*examples(support), *examples(query)) for support, query in sizes]
        return metaopt.Tasks.from_list(self.items)

    def parameters(self):
        """The learner's, under the oracle's names."""
        pairs = self.learner.named_parameters()
        return {
            k.removeprefix("model.").removeprefix("readout."): p
            for k, p in pairs
            if p.requires_grad
        }

    def precondition(self, weights, name, direction):
        key = "factors./" + name.replace(".", "/")
        if self.name == "MetaSGD":
            return weights[f"{key}/0"] * direction
        if self.name == "MetaCurvature":
            direction = weights[f"{key}/0"] @ direction
            return direction @ weights[f"{key}/1"].T if direction.dim() == 2 else direction
        return direction

    def tasks_at(self, weights, draw):
        for place, item in enumerate(self.items):
            inputs = {"x": item[0], "query_x": item[2]} if self.setting == "inputs" else {}
            rows = [slice(None)] * STEPS
            if self.learner.inner_batch_size:
                rows = list(draw_minibatches(torch.tensor([place]), STEPS, 6, 5, 0, draw)[0])
            has_readout = self.learner.readout is not None
            yield oracle.Task(
                *(self.twin, self.loss_fn, oracle.leaves(weights | inputs), self.rates, item),
                [] if self.name == "ProtoNet" else rows,
                oracle.prototypes if has_readout else None,
                self.setting if self.setting in ("momentum", "adam") else "sgd",
                self.precondition,
            )

    def shared_gradient(self, weights):
        def mean_gradient(weights):
            tasks = list(self.tasks_at(weights, self.calls))
            found = [oracle.grad(t.support_loss(t.start, t.rows[0]), t.start) for t in tasks]
            return {key: sum(g[key] for g in found) / len(found) for key in weights}

        now = mean_gradient(weights)
        if self.shared is None:
            return now
        before = mean_gradient(self.last)
        return {key: now[key] + 0.6 * (self.shared[key] - before[key]) for key in now}

    def expected(self, weights):
        rule = LEARNERS[self.name].rule
        if self.name == "VFML":
            rule = partial(rule, shared=self.shared_gradient(weights))
        return [rule(task) for task in self.tasks_at(weights, self.calls)]

    def advance(self, weights):
        if self.name == "VFML":
            self.shared, self.last = self.shared_gradient(weights), weights
        self.calls += 1

    def weights(self):
        return {key: p.detach().clone() for key, p in self.parameters().items()}


@pytest.mark.parametrize(("name", "setting", "engine"), list(cases(SETTINGS + GENERAL_SETTINGS)))
def test_any_weighting_of_the_losses_gives_that_of_the_meta_gradients(
    name, setting, engine, device
):
    problem = Problem(name, setting, engine, device)
    tasks, shares = problem.draw(), torch.tensor([0.7, -1.3, 2.0], dtype=torch.float64).to(device)
    losses, gradients = zip(*problem.expected(problem.weights()), strict=True)

    found = problem.learner(tasks)
    (shares * found).sum().backward()
    assert_equal(found.detach(), torch.stack(losses).detach(), TOLERANCE)
    for key, param in problem.parameters().items():
        assert_equal(
            param.grad, sum(s * g[key] for s, g in zip(shares, gradients, strict=True)), TOLERANCE
        )
    if setting == "inputs":
        for share, item, gradient in zip(shares, problem.items, gradients, strict=True):
            for x, key in ((item[0], "x"), (item[2], "query_x")):
                by_x = torch.zeros_like(x) if x.grad is None else x.grad
                assert_equal(by_x, share * gradient[key], TOLERANCE)


@pytest.mark.parametrize(
    ("name", "setting", "engine"),
    [*cases(["mini-batches", "uneven"]), *low_rank_cases(LOW_RANK_SETTINGS)],
)
def test_under_storm_the_mean_is_variance_reduced(name, setting, engine, device):
    problem = Problem(name, setting, engine, device)
    optimizer = metaopt.optim.STORM(problem.learner.parameters(), lr=0.2, gamma=0.25)
    weights, previous, estimate = problem.weights(), None, None
    for _ in range(2):
        tasks = problem.draw()
        loss, gradient = oracles.mean_of(problem.expected(weights))
        if previous is not None:
            _, old = oracles.mean_of(problem.expected(previous))
            gradient = {k: g + 0.75 * (estimate[k] - old[k]) for k, g in gradient.items()}
        problem.advance(weights)
        previous, estimate = weights, gradient
        weights = {k: (w - 0.2 * estimate[k]).detach() for k, w in weights.items()}

        assert_equal(optimizer.step(problem.learner.closure(tasks)), loss.detach(), TOLERANCE)
        assert_equal(problem.weights(), weights, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "setting", "engine"), list(cases(["mini-batches", "own rates", "uneven", "readout"]))
)
def test_predict_and_adapt_take_the_inner_steps_and_change_nothing(name, setting, engine, device):
    problem = Problem(name, setting, engine, device)
    tasks, lam = problem.draw(), getattr(problem.learner, "lam", 0.0)
    rule = {}
    if name == "VFML":  # it keeps the shared gradient of its last training call
        problem.learner.closure(tasks)()
        problem.advance(problem.weights())
        rule["change"] = lambda key, _, gradient: 0.25 * gradient + 0.75 * problem.shared[key]
    runs = problem.tasks_at(problem.weights(), 0)
    expected = [task.predict(task.adapt(lam, **rule)[0]).detach() for task in runs]
    x, y, query_x, _ = problem.items[0]
    with nothing_changes(problem.learner), torch.inference_mode():
        assert_equal(list(problem.learner.predict(tasks)), expected, TOLERANCE)
        assert_equal(problem.learner.adapt(x, y)(query_x), expected[0], TOLERANCE)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_run_resumes_bit_for_bit(name, device, tmp_path):
    def train(problem, batches):
        optimizer = torch.optim.SGD(problem.learner.parameters(), lr=0.1)
        for tasks in batches:
            optimizer.step(problem.learner.closure(tasks))

    first, second = (Problem(name, "mini-batches", "auto", device) for _ in range(2))
    batches = [first.draw() for _ in range(4)]
    train(first, batches[:2])
    torch.save(first.learner.state_dict(), tmp_path / "learner.pt")
    second.learner.load_state_dict(torch.load(tmp_path / "learner.pt", weights_only=True))
    third = copy.copy(first)
    third.learner = copy.deepcopy(first.learner)
    for problem in (first, second, third):
        train(problem, batches[2:])
        assert_equal(problem.learner.state_dict(), first.learner.state_dict())


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [name for name, entry in LEARNERS.items() if entry.has_kernel])
def test_auto_fuses_on_every_instruction_set(name, kernel_device):
    problem = Problem(name, "plain", "auto", kernel_device)
    tasks = problem.draw()
    loss, gradient = oracles.mean_of(problem.expected(problem.weights()))
    with nothing_changes(problem.learner):
        assert problem.learner.explain(tasks) == "engine: fused"
    assert_equal(problem.learner.closure(tasks)(), loss.detach(), TOLERANCE)
    assert_equal({key: p.grad for key, p in problem.parameters().items()}, gradient, TOLERANCE)
