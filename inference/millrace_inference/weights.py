"""Whole sets of parameters, which take turns in one model's layers."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn

from millrace_inference.cpu_linear import prepack
from millrace_schemas.errors import BadInput
from millrace_services.layout import MODEL_WEIGHTS


@dataclass(eq=False)
class Weights:
    parameters: dict[tuple[nn.Module, str], nn.Parameter]  # by layer and attribute


class WeightSwitch:
    """Changing the weights moves no data, so versions can alternate within one step of the engine."""

    def __init__(self, model: nn.Module) -> None:
        """Give it the model while tied layers still share their parameter."""
        stored_as = {parameter: name for name, parameter in model.named_parameters()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = {}
        for layer in model.modules():
            for attribute, parameter in layer.named_parameters(recurse=False):
                self._places.setdefault(stored_as[parameter], []).append((layer, attribute))
        self._known = set(model.state_dict())
        self._own: Weights | None = None
        self._selected: Weights | None = None

    def select(self, weights: Weights | None) -> None:
        """None is the model's own. Call it only from the thread that computes."""
        if weights is self._selected:
            return
        self._own = self._own or Weights(
            {place: getattr(*place) for places in self._places.values() for place in places}
        )
        for (layer, attribute), parameter in (weights or self._own).parameters.items():
            setattr(layer, attribute, parameter)
        self._selected = weights

    def load(self, folder: Path) -> Weights:
        """Reads a tensor at a time, from any thread. A missing or unknown one is an error, never skipped."""
        weights = Weights({})
        with safe_open(folder / MODEL_WEIGHTS, "pt") as file:
            stored = set(file.keys())
            if misfits := (self._places.keys() - stored) | (stored - self._known):
                raise BadInput(f"the weights and this base model do not both have {min(misfits)}")
            for name, places in self._places.items():
                tensor = file.get_tensor(name)
                for place in places:
                    weights.parameters[place] = _laid_out_like(getattr(*place), tensor, name)
        return weights


def _laid_out_like(present: Tensor, stored: Tensor, name: str) -> nn.Parameter:
    if stored.shape != present.shape:
        raise BadInput(f"the weights' {name} has the wrong shape for this base model")
    if present.is_mkldnn:
        return prepack(stored.float())
    return nn.Parameter(stored.to(present.device, present.dtype, copy=True), False)
