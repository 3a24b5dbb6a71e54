"""What the learners that also learn how to step share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Size, Tensor, nn

from metaopt.engines.job import Job
from metaopt.engines.step_rule import Preconditioner
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Options
from metaopt.learners.maml import MAML
from metaopt.learners.rates import InnerRates, key_of, named_parameters, rates_by_parameter

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Served(NamedTuple):
    """A parameter as it was when its factors were made."""

    shape: Size
    keys: list[str]


class PreconditionedMAML(MAML):
    """MAML whose inner directions pass through a linear map that is meta-learned too.

    A parameter that starts to adapt or changes its shape later has no factors, and steps plainly.

    Attributes:
        factors: The map's parameters. Those of `fc.weight` are "/fc/weight/0", "/fc/weight/1", ...
    """

    _LEAST_STEPS = 1
    _apply_factors: Callable[[Tensor, list[Tensor], int], Tensor]

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(model, loss_fn, inner_lr, inner_steps, inner_batch_size, **options)
        self.factors = nn.ParameterDict()
        self._served: dict[str, _Served] = {}
        rates = rates_by_parameter(model, inner_lr)
        for name, param in named_parameters(model):
            if rates.pop(id(param), 0) and param.requires_grad:
                factors = self._initial_factors(param.detach())
                keys = [key_of(f"{name}.{index}") for index in range(len(factors))]
                for key, factor in zip(keys, factors, strict=True):
                    self.factors[key] = nn.Parameter(factor)
                self._served[name] = _Served(param.shape, keys)

    @staticmethod
    @abstractmethod
    def _initial_factors(weight: Tensor) -> list[Tensor]:
        """Factors whose map is the identity."""

    def _job(self) -> Job:
        job = super()._job()
        params, factors = job.survey.params, self.factors
        indices = {id(param): index for index, param in enumerate(params)}
        served: dict[int, range] = {}
        for name, param in named_parameters(self.model):
            own, index = self._served.get(name), indices[id(param)]
            if own is None or own.shape != param.shape or not job.rates[index]:
                continue
            served[index] = range(len(params), len(params) + len(own.keys))
            for factor in (factors[key] for key in own.keys):
                params.append(factor)
                job.rates.append(0.0 if factor.requires_grad else None)
        job.rule = job.rule._replace(preconditioner=Preconditioner(self._apply_factors, served))
        return job

    def _own_parameters(self) -> list[Tensor]:
        return [*super()._own_parameters(), *self.factors.values()]
