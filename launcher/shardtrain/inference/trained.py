"""A checkpoint's weights, whole and in one process, whatever layout saved it."""

import torch

from shardtrain import lora
from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.names import weight_of
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.run.adapters import quantized_weights, saved_adapter
from shardtrain.run.builders import bare_model
from shardtrain.run.earlier_weights import BUFFERS, check_base
from shardtrain.run.saved import SavedRun
from shardtrain.run.start import base_weights, start_before


class TrainedWeights:
    """Reads the model's tensors one at a time, with floats in fp32 and with adapters merged into them."""

    def __init__(self, run: SavedRun, checkpoint: Checkpoint) -> None:
        config, self._checkpoint = run.config, checkpoint
        self._settings = config.lora
        self.model = bare_model(config.model, config.seed, run.working_folder)
        """It has no adapters, and its parameters may have no values."""
        self.base: WeightSource | None = None
        """With LoRA, the source of the frozen weights."""
        self.adapter = saved_adapter(checkpoint)
        if config.lora.rank:
            start = start_before(checkpoint.path, config.checkpoint.init_from)
            self.model, self.base = base_weights(start, config.model, self.model, config.seed)
            check_base(checkpoint, lora.base_hash(self.model, self.base, Axis()))
        self._quantized = quantized_weights(config.model, self.model, config.model.quantize)
        self._parameters = dict(self.model.named_parameters())
        for name in saved_names(checkpoint):
            if (weight_of(name) if lora.is_adapter(name) else name) not in self._parameters:
                raise Refusal(
                    f"{checkpoint.path} is of another model: it holds {WEIGHTS}/{name}, which this one "
                    "lacks. Use the model settings that it was saved with."
                )

    def read(self, name: str) -> torch.Tensor:
        if name not in self._parameters:
            buffer = self.model.get_buffer(name)
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            return self._loaded(f"{BUFFERS}/{name}", torch.empty(buffer.shape, dtype=dtype))
        parameter = self._parameters[name]
        if not parameter.is_floating_point():
            return parameter.data
        if f"{WEIGHTS}/{name}" in self._checkpoint.entries or not self._settings.rank:
            weight = self._loaded(f"{WEIGHTS}/{name}", torch.empty(parameter.shape))
        elif self.base is not None:
            weight = self.base(Layout.whole(name, parameter.shape)).float().view(parameter.shape)
        else:
            weight = parameter.data.float()
        # Text never reached a tower that the model itself freezes, so that keeps its exact weights.
        if name in self._quantized and parameter.requires_grad:
            weight = lora.as_quantized(self.model, name, weight)
        if not self.adapter:
            return weight
        layer = self.model.get_submodule(name.rpartition(".")[0])
        return lora.merged(layer, name, weight, self.adapter, self._settings.scale)

    def _loaded(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        load(self._checkpoint, {key: tensor})
        return tensor


def saved_names(checkpoint: Checkpoint) -> list[str]:
    """Of the parameters that it holds."""
    return [key.removeprefix(f"{WEIGHTS}/") for key in checkpoint.entries if key.startswith(f"{WEIGHTS}/")]
