"""VR-Reptile's, MAML's and MUSML's steps, called from Python and replayed from the user's graph."""

from contextlib import contextmanager
from functools import lru_cache, partial

import pytest
import torch

import metaopt
from bench import maml_peers, test_maml, test_musml, test_vr_reptile
from bench.gpu.contest import (
    DEVICE,
    MARKS,
    Target,
    attempted,
    captured,
    record,
    share_machine,
    warmed,
)
from bench.reptile_peers import TaskLoop, Vmap
from bench.workloads import IMAGE_WORKLOADS, WORKLOADS, Workload, flat

pytestmark = MARKS

SMALL = {name: WORKLOADS[name] for name in ("sine", "head", "wide")}
EVERY_WORKLOAD = SMALL | IMAGE_WORKLOADS | {"sine4096": SMALL["sine"]._replace(tasks=4096)}
OURS, LOOP, COMPILED = "metaopt", "task loop", "vmap compiled"
REFERENCE = False, "vmap"
# All of MUSML's tasks at once take vmap 38 GB on omniglot and 65 GB on mini.
MUSML_CHUNKS = {IMAGE_WORKLOADS["omniglot"]: 2, IMAGE_WORKLOADS["mini"]: 1}
# Rounding decides which values win their pooling windows, and TF32's moves MAML's gradient by about
# a fifth. So on images the timed results are held only loosely, and ours is also run in float64.
TF32_TOLERANCE = 0.5


def vr_reptile(name, workload, mode):
    """The step, and a function from its output to what the steps so far have computed."""
    kinds = {LOOP: TaskLoop, "vmap": Vmap, OURS: test_vr_reptile.Ours}
    kind = kinds.get(name, partial(Vmap, compile_options={"mode": mode}))
    model, x, y = test_vr_reptile.problem(workload, DEVICE)
    start = flat(model.parameters()).detach()
    subject = kind(model, workload.loss_fn, **test_vr_reptile.OPTIONS)
    return partial(subject.step, x, y), lambda _: flat(subject.weights).detach() - start


def maml(name, workload, mode):
    kinds = {LOOP: maml_peers.task_loop, "vmap": maml_peers.vmapped, OURS: test_maml.ours}
    kind = kinds.get(name, partial(maml_peers.vmapped, compile_mode=mode))
    model, *data = test_maml.problem(workload, DEVICE)
    return kind(model, workload.loss_fn, test_maml.INNER_LR, test_maml.STEPS, *data), flat


def musml(name, workload, mode):
    vmapped = partial(test_musml.vmapped, chunk_tasks=MUSML_CHUNKS.get(workload))
    kinds = {LOOP: test_musml.task_loop, "vmap": vmapped, OURS: test_musml.ours}
    kind = kinds.get(name, partial(vmapped, compile_mode=mode))
    model, *data = test_maml.problem(workload, DEVICE)
    learner = metaopt.MUSML(model, workload.loss_fn, *test_musml.SETTINGS)
    return kind(learner, *data), flat


METHODS = {"VR-Reptile": vr_reptile, "MAML": maml, "MUSML": musml}
TARGETS = {
    f"{method} {name}": Target(2, (COMPILED,)) for method in METHODS for name in EVERY_WORKLOAD
}


def entries(workload):
    """(is it replayed, implementation). A loop over 4,096 tasks takes a minute a step."""
    called = [OURS, "vmap", COMPILED] + ([] if workload == "sine4096" else [LOOP])
    replayed = [OURS, COMPILED] if workload in ("sine", "head") else []
    return [(False, name) for name in called] + [(True, name) for name in replayed]


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_near(result, expected, tolerance):
    assert (result - expected).norm() < tolerance * expected.norm()


def check_in_float64(method, workload):
    def second_result(name):
        step, read = METHODS[method](name, workload, None)
        step()
        return read(step())

    with in_float64():
        assert_near(second_result(OURS), second_result(LOOP), 1e-6)


def prepare(method, workload, is_replayed, name):
    """The step as it is timed, the time of its first call, and its result once it has settled."""
    if name == OURS and workload in IMAGE_WORKLOADS:
        check_in_float64(method, EVERY_WORKLOAD[workload])
    mode = "default" if is_replayed else "reduce-overhead"
    step, read = METHODS[method](name, EVERY_WORKLOAD[workload], mode)
    first = warmed(step)
    if is_replayed:
        step = captured(step)
    else:
        step()  # as capturing takes one
    return step, first, read(step())


@lru_cache(maxsize=1)
def subjects(method, workload, session):
    """The selected entries and the reference, all prepared before any waits for the machine."""
    cases = [item.callspec.params for item in session.items if item.function is test_step]
    own = [case for case in cases if (case["method"], case["workload"]) == (method, workload)]
    wanted = {REFERENCE, *((case["is_replayed"], case["name"]) for case in own)}
    share_machine()
    torch.compiler.reset()
    return {e: attempted(prepare, method, workload, *e) for e in entries(workload) if e in wanted}


@pytest.mark.parametrize(
    ("method", "workload", "is_replayed", "name"),
    [(m, w, *entry) for m in METHODS for w in EVERY_WORKLOAD for entry in entries(w)],
)
def test_step(benchmark, request, method, workload, is_replayed, name):
    prepared = subjects(method, workload, request.session)
    (step, first, result), expected = prepared[is_replayed, name](), prepared[REFERENCE]()[-1]
    is_image = workload in IMAGE_WORKLOADS
    assert_near(result, expected, TF32_TOLERANCE if is_image else Workload.tolerance)
    group = f"{method} {workload}" + (", in the user's graph" if is_replayed else "")
    record(benchmark, group, name, step, first=first)
