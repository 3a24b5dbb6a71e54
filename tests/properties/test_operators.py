"""Every native operator, called directly with random shapes, strides, dtypes and bad arguments.

`make sanitize` runs many more cases, under the address sanitizer.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from metaopt.ops import library
from tests.conftest import needs_gpu
from tests.properties.distortions import distort_call, restride_call
from tests.properties.draws import Draw
from tests.properties.valid_calls import VALID_CALLS
from tests.users_graph import capturing

CASES = int(os.environ.get("METAOPT_CASES", "16"))
# A crash takes pytest's report with it, so each call can be written to a file first.
LAST_CALL = os.environ.get("METAOPT_LAST_CALL")


class Operator:
    def __init__(self, name, device):
        self.name, self.device, self.backend = name, device, torch.get_device_module(device)
        self.instruction_set = library.active_instruction_set()
        self.function = getattr(library.operators, name).default
        self.schema = self.function._schema
        self.written = [argument.name for argument in self.schema.arguments if argument.is_write]

    def draw_calls(self, count, allows_empty=False):
        """Each instruction set gets cases of its own."""
        for case in range(count):
            seed = f"{self.name} {self.instruction_set.name} {count} {case}"
            draw = Draw(seed, device=self.device, allows_empty=allows_empty)
            values = VALID_CALLS[self.name](draw)
            torch.set_num_threads(draw.choice([1, 1, 1, 2, 3]))
            yield draw, {argument.name: values[argument.name] for argument in self.schema.arguments}

    def __call__(self, arguments):
        """What the operator returns, and what it writes."""
        if LAST_CALL:
            Path(LAST_CALL).write_text(self.describe(arguments), "utf-8")
        stream = self.backend.current_stream()
        # A thread keeps its workspace, and a larger one left by another call would hide an overrun.
        with ThreadPoolExecutor(1) as thread, library.instruction_set(self.instruction_set):
            returned = thread.submit(self._call_on, stream, arguments.values()).result()
        return self.results(returned, arguments)

    def results(self, returned, arguments):
        return tree_leaves([returned, [arguments[name] for name in self.written]])

    def _call_on(self, stream, values):
        """A new thread starts on the default stream, which does not wait for the operands."""
        with self.backend.stream(stream):
            return self.function(*values)

    def attempt(self, arguments):
        """The results, or else the message of a refusal."""
        try:
            return self(arguments), None
        except RuntimeError as error:
            return None, str(error)

    def describe(self, arguments):
        def layout(tensor):
            return f"{tensor.dtype} {list(tensor.shape)} strides {list(tensor.stride())}"

        return f"{self.name}: {tree_map_only(Tensor, layout, arguments)}\n"


@pytest.fixture(params=VALID_CALLS)
def operator(request, kernel_device):
    name = f"metaopt::{request.param}"
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        name, kernel_device.type.upper()
    ):
        pytest.skip(f"{name} has no kernel for this device")
    return Operator(request.param, kernel_device)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def copied(arguments):
    return tree_map_only(Tensor, torch.clone, arguments)


def memory_of(value):
    """The bytes under the tensors, those between their elements included."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    views = [own.new_empty(0, dtype=torch.uint8).set_(own.untyped_storage()) for own in tensors]
    return [view.cpu().numpy().tobytes() for view in views]


def test_every_native_operator_is_covered():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("metaopt::")]
    in_cpp = re.compile(r"debug: registered at \S+\.(cpp|cu)\b")
    native = {name for name in names if in_cpp.search(torch._C._dispatch_dump(name))}
    assert native == {f"metaopt::{name}" for name in VALID_CALLS}


@pytest.mark.skipif(not LAST_CALL, reason="only under make sanitize")
def test_the_library_in_use_is_the_sanitized_one():
    assert b"__asan_report" in Path(library.__file__).with_name("_cpu.so").read_bytes()


@pytest.mark.sanitize
def test_valid_calls_give_finite_repeatable_results(operator):
    for _, arguments in operator.draw_calls(CASES // 4):
        call = operator.describe(arguments)
        inputs = [value for name, value in arguments.items() if name not in operator.written]
        expected, before = operator(copied(arguments)), memory_of(inputs)
        results = operator(arguments)
        assert memory_of(inputs) == before, call
        assert all(own.isfinite().all() for own in results if isinstance(own, Tensor)), call
        torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=call)


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("name", VALID_CALLS)
def test_a_replayed_call_gives_what_a_direct_one_does(name):
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"metaopt::{name}", "CUDA"):
        pytest.skip(f"{name} has no CUDA kernel")
    operator = Operator(name, torch.device("cuda"))
    for _, arguments in operator.draw_calls(CASES):
        expected = operator(copied(arguments))
        with capturing() as graph:
            returned = operator.function(*arguments.values())
        graph.replay()
        results, call = operator.results(returned, arguments), operator.describe(arguments)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=call)


def test_strides_change_nothing_or_are_refused(operator):
    for draw, arguments in operator.draw_calls(CASES // 4 + 1):
        strided = restride_call(draw, arguments)
        call = operator.describe(strided)
        results, refusal = operator.attempt(strided)
        if refusal is None:
            torch.testing.assert_close(results, operator(arguments), msg=call)
        else:
            assert re.search("contiguous|channels-last", refusal), call


def test_bad_arguments_are_refused_before_anything_is_written(operator):
    """A spoilt call may still be valid. If it is not, it raises, and never crashes."""
    if not operator.schema.arguments:
        pytest.skip("it takes no arguments")
    refusals = 0
    for draw, valid in operator.draw_calls(CASES, allows_empty=True):
        arguments = distort_call(draw, operator.schema, valid)
        before = memory_of(arguments)
        _, refusal = operator.attempt(arguments)
        if refusal is not None:
            refusals += 1
            assert memory_of(arguments) == before, operator.describe(arguments) + refusal
    assert refusals > 0
