"""Makes the ranks' copies of a model equal, and notices when they no longer are."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from metaopt._capture import is_captured
from metaopt.distributed.ranks import Group, GroupChoice, Ranks, digest
from metaopt.distributed.roll_call import INDEPENDENT_RUNS, RankError

Replicated: TypeAlias = nn.Module | list[Tensor]
State: TypeAlias = dict[str, Tensor]

_LONGEST_INTERVAL = 64  # roll calls between two comparisons
_WORDS = {1: torch.uint8, 2: torch.int16}


class Replica(Group):
    """A group, and what its owner knows of the other ranks' copies of its weights."""

    def __init__(self, choice: GroupChoice = None, is_lost: bool = False) -> None:
        super().__init__(choice, is_lost)
        self._identity: list[int] = []
        self._due, self._interval = 0, 1
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def align(self, ranks: Ranks, owner: Replicated, may_write: bool = True) -> None:
        """Before a step. New parameters take rank 0's values, and others are compared at times.

        The ranks' gradients are equal, but their optimizers and their users may not be. Unless it
        `may_write`, new parameters have to be equal already.
        """
        params = list(owner.parameters()) if isinstance(owner, nn.Module) else owner
        identity = [id(ranks.roll_call), *map(id, params)]
        is_new = identity != self._identity
        is_due = ranks.roll_call.count >= self._due
        if not is_new and (not is_due or (params and is_captured(params[0].device))):
            return
        state = _state_of(owner)
        own = None if is_new else self._without_waiting(_checksum(state))
        checksums = _compare(ranks, state, own)
        if None in checksums or len(set(checksums)) > 1:
            # Processors of different kinds round differently, which is no reason to stop.
            find = _differing if may_write and None in checksums else _rounding_differences
            first_values = find(ranks, state)
            _load(owner, first_values if may_write else {})
        if None in checksums:
            self._identity, self._interval, self._in_flight = identity, 1, None
        self._due = ranks.roll_call.count + self._interval
        self._interval = min(4 * self._interval, _LONGEST_INTERVAL)

    def _without_waiting(self, total: Tensor) -> int:
        """From a GPU, the checksum of the comparison before, which has long since arrived."""
        if not total.is_cuda:
            return int(total)
        earlier, copy = self._in_flight, total.to("cpu", non_blocking=True)
        self._in_flight = copy, torch.cuda.current_stream(total.device).record_event()
        if earlier is None:
            return 0
        value, arrival = earlier
        if not arrival.query():
            arrival.synchronize()
        return int(value)


def synchronize(module: nn.Module, process_group: GroupChoice = None) -> None:
    """Gives every rank the `state_dict` that `module` has on rank 0. All ranks must call it.

    A learner does this at its first training call. Call it after loading weights on one rank only.

    Example:
        >>> synchronize(nn.Linear(3, 1))  # in a single process it does nothing
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    if (ranks := Group(process_group).ranks()) is not None:
        state = _state_of(module)
        _compare(ranks, state, None)
        _load(module, _differing(ranks, state))


def check_equal(ranks: Ranks, module: nn.Module) -> None:
    """Raises unless the ranks' modules differ by rounding at most. It changes nothing."""
    state = _state_of(module)
    if len(set(_compare(ranks, state, int(_checksum(state))))) > 1:
        _rounding_differences(ranks, state)


def check_self_contained(modules: Iterable[nn.Module]) -> None:
    """Refuses modules that talk to other ranks, whose inner loops are on other tasks.

    A learner, which has a replica, talks only between its inner loops.
    """
    for module in modules:
        name = type(module).__name__
        if isinstance(module, nn.parallel.DistributedDataParallel):
            advice = "use the module inside it. metaopt averages the meta-gradients itself"
        elif isinstance(module, nn.SyncBatchNorm):
            advice = "use ordinary batch norm. metaopt averages its running statistics itself"
        elif hasattr(type(module), "reshard") or any(
            hasattr(param, "device_mesh") for param in module._parameters.values()
        ):
            advice = "give every rank the whole model, not a shard of it"
        elif "_replica" not in vars(module) and getattr(module, "process_group", None) is not None:
            advice = "build it without a process_group"
        else:
            continue
        raise TypeError(f"a {name} would mix the inner loops of different ranks' tasks: {advice}")


def _state_of(owner: Replicated) -> State:
    """On the first parameter's device, which is the one that the group is known to serve."""
    first: Tensor | None
    if isinstance(owner, nn.Module):
        first, found = next(owner.parameters(), None), owner.state_dict()
    else:
        first, found = owner[0], {f"parameter {index}": p for index, p in enumerate(owner)}
    return {
        name: value.detach().to(
            (value if first is None else first).device, non_blocking=value.is_cpu
        )
        for name, value in found.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and value.numel()
    }


def _load(owner: Replicated, values: State) -> None:
    if not values:
        return
    if isinstance(owner, nn.Module):
        owner.load_state_dict(values, strict=False)
        return
    with torch.no_grad():
        for name, param in _state_of(owner).items():
            if name in values:
                param.copy_(values[name])


def _words(tensor: Tensor) -> Tensor:
    """The tensor's bits, as integers. Their sum does not depend on the order of its terms."""
    return tensor.contiguous().view(-1).view(_WORDS.get(tensor.element_size(), torch.int32))


def _checksum(state: State) -> Tensor:
    """Equal for equal bits, whatever the processor and its threads."""
    sums = [_words(tensor).sum() for tensor in state.values()]
    return torch.stack(sums).sum() if sums else torch.tensor(0)


def _compare(ranks: Ranks, state: State, total: int | None) -> list[int | None]:
    layout = digest([(value.shape, value.dtype) for value in state.values()])
    replies = ranks.roll_call("a comparison of the weights", [layout, total])
    if any(other != layout for other, _ in replies):
        raise RankError("the ranks' models differ in their tensors' number, shapes or dtypes")
    return [own for _, own in replies]


def _differing(ranks: Ranks, state: State) -> State:
    """Rank 0's values, where this rank's are not the same."""
    found = {}
    for name, value in state.items():
        first = value.clone(memory_format=torch.contiguous_format)
        ranks.broadcast_(first.view(-1).view(torch.uint8))
        if ranks.rank and not torch.equal(_words(first), _words(value)):
            found[name] = first
    return found


def _rounding_differences(ranks: Ranks, state: State) -> State:
    """Like `_differing`, but raises on every rank if any difference is more than rounding."""
    found = _differing(ranks, state)
    far = next((name for name, first in found.items() if not _is_close(state[name], first)), None)
    for rank, name in enumerate(ranks.roll_call("a search for differences", far)):
        if name is not None:
            raise RankError(
                f"{name} differs between ranks 0 and {rank}. Give every rank the same optimizer, "
                "schedule and checkpoint. If the weights were set on rank 0 alone, call "
                f"metaopt.distributed.synchronize(module) on all. {INDEPENDENT_RUNS}"
            )
    return found


def _is_close(own: Tensor, first: Tensor) -> bool:
    if not first.is_floating_point():
        return False
    slack = torch.finfo(first.dtype).eps ** 0.75 * first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(own, first, rtol=0, atol=slack, equal_nan=True)
