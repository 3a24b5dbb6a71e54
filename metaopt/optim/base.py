"""The update that all the optimizers share, once they have their gradients."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from metaopt._checks import check_non_negative
from metaopt._eager import eager
from metaopt._hosts import check_closure_covers_the_step, is_read_by_lightning
from metaopt.engines.module_watch import compiled
from metaopt.learners.closure import Gradients
from metaopt.ops.library import KERNEL_DTYPES
from metaopt.ops.multi_tensor import OuterOperands, any_nonfinite, outer_step_
from metaopt.optim.gradient_watch import GradientWatch, Zeros, any_nonzero
from metaopt.optim.passes import put_gradients, read_gradients
from metaopt.optim.progress import Progress
from metaopt.optim.shards import is_sharded, local, meshes_of, placed_like, set_on_any_rank
from metaopt.optim.skips import SkipLog
from metaopt.optim.state import Group, State, check_saved_state, fits, fitted_state, new_state


class VarianceReduced(Optimizer):
    """Keeps STORM's estimate `c = g + (1 - gamma) (c - g_previous)`, and descends along it."""

    _SHARED_OPTIONS: tuple[str, ...] = ("exact",)
    """Options that no group may set differently from the first."""
    _TAKES_SHARDS = False

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check_options(defaults)
        self._skips, self._progress = SkipLog(), Progress()
        self._gradient_observer: Callable[[list[Tensor]], None] | None = None
        super().__init__(params, defaults)
        self.param_groups[0]["skipped_steps"] = 0

    @property
    def skipped_steps(self) -> int:
        """How many steps changed nothing because a gradient was not finite."""
        return self._skips.total

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then calls `step()` even after an overflow, and leaves the unscaling to it.

        Lightning would conclude that the gradients cannot be unscaled first, and refuse to clip.
        """
        return not is_read_by_lightning()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_groups()
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise ValueError("a parameter is listed twice, and would be stepped twice")
            for param in param_group["params"]:
                if is_sharded(param) and not self._TAKES_SHARDS:
                    raise ValueError(
                        f"{type(self).__name__}'s inner loops need whole parameters, not shards: "
                        "leave the model unsharded, and share the tasks with process_group="
                    )
                is_supported = param.dtype in KERNEL_DTYPES and param.layout is torch.strided
                if param.requires_grad and not is_supported:
                    raise ValueError(
                        f"{type(self).__name__} optimizes dense float32, float64, bfloat16 and "
                        f"float16 tensors, not {param.layout} {param.dtype}"
                    )
        except BaseException:
            self.param_groups.pop()
            raise

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        groups = [] if set_to_none else self.param_groups
        kept = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        self._progress.zeros = Zeros(kept)

    def state_dict(self) -> StateDict:
        # Groups are the one place for optimizer-wide values that every checkpointing tool keeps.
        self.param_groups[0]["skipped_steps"] = self.skipped_steps
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        # torch would cast the state to its parameter's dtype, and so round the float32 state of
        # half weights. These hooks carry it past that, after the user's pre-hooks have seen it.
        loaded: dict[Tensor, State] = {}

        def take_state(_: Optimizer, saved: StateDict) -> StateDict:
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                self._check_saved_group(saved_group)
                for param, key in zip(group["params"], saved_group["params"], strict=False):
                    if state := saved["state"].get(key):
                        check_saved_state(param, saved_group, state)
                        loaded[param] = fitted_state(param, state)
            return {**saved, "state": {}}

        def put_state(_: Optimizer) -> None:
            self.state.update(loaded)
            self._skips = SkipLog(self.param_groups[0]["skipped_steps"])

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_skips": self._skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_gradient_observer", None)
        vars(self).setdefault("_progress", Progress())

    def _check_options(self, group: Group) -> None:
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError(f"a tensor lr must have one element, not shape {tuple(lr.shape)}")
        if not isinstance(lr, Tensor) or lr.is_cpu:
            check_non_negative("lr", lr)
        if not 0 < group["gamma"] <= 1:
            raise ValueError(f"gamma must be in (0, 1], not {group['gamma']!r}")
        check_non_negative("weight_decay", group["weight_decay"])

    def _check_groups(self) -> None:
        """Schedulers and users write to the groups, so every step checks them again."""
        first = self.param_groups[0]
        for group in self.param_groups:
            self._check_options(group)
            if group is not first:
                for name in self._SHARED_OPTIONS:
                    if group[name] != first[name]:
                        raise ValueError(f"every parameter group must have the same {name}")

    def _check_dense(self, gradients: Iterable[Tensor]) -> None:
        for gradient in gradients:
            if gradient.layout is not torch.strided:
                raise ValueError(f"{type(self).__name__} does not support sparse gradients")

    def _check_saved_group(self, saved: Group) -> None:
        missing = self.defaults.keys() - saved.keys() - {"differentiable"}
        if missing or ("betas" in saved) != ("betas" in self.defaults):
            raise ValueError(f"this state_dict was not saved by {type(self).__name__}")
        self._check_options(saved)

    def _prepare(self) -> list[Tensor]:
        """Checks everything that could make a step fail halfway, and returns the parameters."""
        self._check_groups()
        params: list[Tensor] = [param for group in self.param_groups for param in group["params"]]
        if len(devices := {param.device for param in params}) > 1:
            raise ValueError(
                f"the parameters are on several devices, {sorted(map(str, devices))}: "
                "use one optimizer for each device"
            )
        for param, state in self.state.items():
            if state and not fits(param, state):
                state.update(fitted_state(param, state))
        return params

    def _parameter_ids(self) -> set[int]:
        return {id(param) for group in self.param_groups for param in group["params"]}

    def _notice_compilation(self, params: list[Tensor]) -> None:
        """Must come before the user's passes, whose buffers would otherwise go unprotected."""
        compiled.refresh(params if self._progress.is_new else ())
        self._progress.is_new = False

    def _answer_checkpoint_probe(self) -> bool:
        """Distributed checkpointing calls `step()` at lr 0 to learn the shapes of a new state."""
        if any(self.state.values()) or any(group["lr"] for group in self.param_groups):
            return False
        params = [param for group in self.param_groups for param in group["params"]]
        if any_nonzero(list(read_gradients(params).values())):
            return False  # the first step of a warm-up
        for group in self.param_groups:
            probed = [param for param in group["params"] if param.grad is not None]
            self.state.update({param: new_state(param, group) for param in probed})
        return True

    def _without_accumulation(
        self, closure: Callable[[], Any], params: list[Tensor]
    ) -> Callable[[], Any]:
        """For inner loops, which would drop the micro-batches that came before the closure's."""
        check_closure_covers_the_step()
        zeros, earlier = self._progress.zeros, read_gradients(params)
        if zeros is None or "found_inf" in vars(self):  # left by the last step, or for a scaler
            return closure

        def checked() -> Any:
            if not earlier:
                return closure()
            put_gradients(params, earlier)
            earlier.clear()
            with closing(GradientWatch(params, zeros)) as watch:
                loss = closure()
            if watch.has_residue():
                raise RuntimeError(
                    f"{type(self).__name__} runs inner loops on the closure alone, so gradients "
                    "cannot be accumulated before it: put the whole task in the closure, or "
                    "accumulate the losses of a metaopt.Reptile learner under STORM"
                )
            return loss

        return checked

    def _needs_second_gradient(self) -> bool:
        groups = self.param_groups
        return groups[0]["exact"] and any(group["gamma"] < 1 for group in groups)

    def _previous_weights(self) -> dict[int, Tensor]:
        """By `id` of the parameter. Empty if this step needs no second gradient."""
        if not self._needs_second_gradient():
            return {}
        return {id(param): state["previous"] for param, state in self.state.items() if state}

    def _update(
        self, current: Gradients, previous: Gradients | None, overflow: Tensor | None = None
    ) -> Tensor | None:
        """Takes the step, and returns a flag that is set if it was skipped.

        Args:
            current: The gradients at the current weights.
            previous: Those at the previous weights, unless `current` already has them discounted.
            overflow: A further flag that cancels the step.
        """
        self._progress.zeros = None
        gradients = [*current.values(), *(previous or {}).values()]
        if not gradients:
            return None
        self._check_dense(gradients)
        meshes = meshes_of(gradients)
        skip = any_nonfinite(list(map(local, gradients)) if meshes else gradients)
        if overflow is not None:
            skip |= overflow.to(skip.device) != 0
        if meshes:
            skip = set_on_any_rank(skip, meshes)
        if self._skips.record(skip):
            return skip
        if self._gradient_observer is not None and not skip:
            own = self._parameter_ids()
            if observed := [gradient for key, gradient in current.items() if key in own]:
                self._gradient_observer(observed)

        for group in self.param_groups:
            operands = self._operands(group, current, previous, skip)
            if operands.weights:
                outer_step_(
                    _local_operands(operands) if meshes else operands,
                    skip,
                    lr=group["lr"],
                    gamma=float(group["gamma"]),
                    weight_decay=float(group["weight_decay"]),
                    betas=group.get("betas", (0.0, 0.0)),
                    eps=group.get("eps", 0.0),
                    maximize=group["maximize"],
                )
                if meshes:
                    increment_version(operands.weights)
        return skip

    def _operands(
        self, group: Group, current: Gradients, previous: Gradients | None, skip: Tensor
    ) -> OuterOperands:
        params, states = [], []
        for param in group["params"]:
            state = self.state.get(param)
            if id(param) in current or (state and previous and id(param) in previous):
                if not state:
                    state = self.state[param] = new_state(param, group)
                params.append(param)
                states.append(state)
            elif state and group["exact"]:
                # It rests, but it is part of the point at which the others' estimates are formed.
                anchor = local(state["previous"])
                anchor.copy_(torch.where(skip != 0, anchor, local(param).detach()))

        def gradients(found: Gradients) -> list[Tensor]:
            return [found[id(p)] if id(p) in found else torch.zeros_like(p) for p in params]

        def column(key: str) -> list[Tensor]:
            return [state[key] for state in states] if states and key in states[0] else []

        return OuterOperands(
            params,
            gradients(current),
            [] if previous is None else gradients(previous),
            column("estimate"),
            column("previous" if group["exact"] else "lookahead"),
            column("exp_avg"),
            column("exp_avg_sq"),
            column("step"),
            column("lookahead_gamma"),
        )


def _local_operands(operands: OuterOperands) -> OuterOperands:
    """This rank's parts, on which the kernel runs as on any tensors."""
    placed = operands._replace(
        gradients=list(map(placed_like, operands.gradients, operands.weights)),
        previous_gradients=list(map(placed_like, operands.previous_gradients, operands.weights)),
    )
    return OuterOperands(*(list(map(local, column)) for column in placed))
