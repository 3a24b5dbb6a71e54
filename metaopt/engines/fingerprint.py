"""Everything that a network of torch's own layers reads, so that it need not be traced again."""

from torch import Tensor, nn
from torch.nn import functional as F

from metaopt.engines.survey import Survey

# What each class's forward reads, besides its mode, parameters, buffers and children.
_ATTRIBUTES: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Sequential: (),
    nn.Linear: (),
    nn.Identity: (),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Dropout: ("p",),
    nn.ReLU: (),
    nn.LeakyReLU: ("negative_slope",),
    nn.Tanh: (),
    nn.Sigmoid: (),
    nn.SiLU: (),
    nn.GELU: ("approximate",),
    nn.MSELoss: ("reduction",),
    nn.CrossEntropyLoss: ("reduction", "ignore_index", "label_smoothing"),
    nn.BCEWithLogitsLoss: ("reduction",),
    nn.BCELoss: ("reduction",),
}
_LOSSES = (F.mse_loss, F.cross_entropy, F.binary_cross_entropy_with_logits, F.binary_cross_entropy)


def fingerprint(survey: Survey, x: Tensor, y: Tensor) -> list[object] | None:
    """Equal for calls that trace alike, or `None` if any of the user's own code would run.

    It names objects by `id`, so it is valid only while `survey` is kept alive.
    """
    if not (isinstance(survey.loss_fn, nn.Module) or survey.loss_fn in _LOSSES):
        return None
    parts: list[object] = [id(survey.loss_fn), x.shape[2:], x.dtype, y.shape[2:], y.dtype]
    for module in survey.modules:
        kind, state = type(module), vars(module)
        names = _ATTRIBUTES.get(kind)
        if names is None or "forward" in state:
            return None
        parts += id(module), kind.forward, state["training"]
        for name in names:
            parts.append(state[name])
        for members in (module._modules, module._parameters, module._buffers):
            if members:
                parts += map(id, members.values())
    for param in survey.params:
        parts += param.shape, param.dtype
    return parts
