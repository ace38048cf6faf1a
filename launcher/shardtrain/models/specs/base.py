"""All that the launcher knows about one kind of model."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from shardtrain.core.config.targets import instantiate, locate
from shardtrain.core.errors import Refusal
from shardtrain.core.plan import Plan
from shardtrain.data.examples import Classes, ModelInfo
from shardtrain.data.hub import at_revision
from shardtrain.models.hf.files.translation import Translation

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardtrain.core.experts import Balance
    from shardtrain.core.layout import WeightSource
    from shardtrain.models.hf.weights.stored_names import Origin

TRAINING_KEYS = "dropout", "router_loss", "router_bias_rate", "allow_unused"
"""The keys under `model` that are the run's own: no checkpoint sets them, and a resume may change them."""
OWN_KEYS = *TRAINING_KEYS, "quantize"
"""With the one that no checkpoint sets either, but that a resume must keep."""


class ModelSpec:
    """A subclass is a dataclass whose fields are the config's `model` section."""

    _target_: str
    pretrained: str | None
    vocab_size: int | None
    context_length: int | None
    dropout: float
    router_loss: float | None = None
    revision: str | None = None
    pretrained_name: str | None = None
    quantize: Literal["nf4"] | None = None

    runs_user_code = False
    """If so, the model may return its own loss, and may not be safe to run on the meta device."""

    @property
    def head(self) -> str | None:
        """The head that a task must name to train it, or None if only its author knows."""
        return None if self.runs_user_code else "causal_lm"

    @property
    def peft_task(self) -> str | None:
        return self.head and "CAUSAL_LM"

    slow_imports: ClassVar[tuple[str, ...]] = ()
    """Modules that building the model needs, and that are worth loading before the ranks are forked."""

    @property
    def source(self) -> str:
        """The folder that `pretrained` names, or its name on the Hub with the run's commit."""
        return at_revision(self.pretrained or "", self.revision)

    def check(self) -> None:
        """Refuses settings that no layout could use."""

    def check_experts(self, ep: int) -> None:
        """Refuses a number of expert ranks that the settings alone show to be impossible."""
        raise Refusal(
            f"parallel.ep={ep} deals out the experts of a mixture, built-in or from transformers, and this "
            "model is neither. Leave it out, or try +recipe=moe."
        )

    def check_context(self, seq_len: int) -> None:
        """Refuses context parallelism, unless the model's tokens meet only in attention that we can serve."""
        raise Refusal("parallel.cp cannot split the positions of this model. Use parallel.dp in its place.")

    def experts_visited(self) -> int:
        """By each token in each layer of a mixture, or 0."""
        return 0

    def balance(self, model: "nn.Module") -> "Balance | None":
        """The balance loss that is to be trained."""
        return None

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        """Refuses what the settings alone show to be impossible, before any rank starts."""

    def with_vocabulary(self, size_of_data: Callable[[], int | None]) -> Self:
        """Fills in the size of the vocabulary, if the settings leave that to the data."""
        return self

    def grown_to(self, vocab_size: int) -> Self:
        """With tables that have room for `data.new_tokens`."""
        return self

    def info(self) -> ModelInfo:
        return ModelInfo(self.vocab_size, self.context_length, self.pretrained is not None)

    def with_classes(self, classes: Classes | None) -> Self:
        """Fills in the classes that the data has."""
        return self

    def trained_whole(self, model: "nn.Module") -> list[str]:
        """The parameters that train beside LoRA's adapters, because they may be new."""
        return []

    def adapter_modules(self, model: "nn.Module") -> list[str]:
        """The modules that an adapter for peft holds whole."""
        return []

    def new_config(self, model: "nn.Module") -> dict[str, Any] | None:
        """The config.json of an export, if the model has another head than `pretrained` may have."""
        return None

    def fetch(self) -> None:
        """Downloads and checks pretrained weights, so that the ranks find them."""

    def build(self) -> "nn.Module":
        """The plain model. Its parameters are on the meta device, unless its constructor fills them."""
        import torch

        from shardtrain.core.parameters import refuse_lazy

        with torch.device("meta" if hasattr(locate("model", self), "initial_distribution") else "cpu"):
            model = instantiate("model", self)
        if not isinstance(model, torch.nn.Module):
            raise Refusal(f"model._target_={self._target_} gave a {type(model).__name__}, not an nn.Module.")
        for name, parameter in model.named_parameters():
            refuse_lazy(name, parameter)
        return model

    def first_weights(self, model: "nn.Module", seed: int) -> tuple["nn.Module", "WeightSource | None"]:
        """The model to train, and where each rank reads its shards. With no source, the model has values."""
        from shardtrain.models.initial import seeded_weights

        distribution = getattr(model, "initial_distribution", None)
        return model, seeded_weights(distribution, seed) if distribution else None

    def plan(self, model: "nn.Module", tp: int = 1, pp: int = 1) -> Plan | None:
        """A Plan that is derived from the model may hold only for that many tensor and pipeline ranks."""
        return Plan.of(model)

    def tiny_copy(self, tp: int, pp: int) -> "tuple[nn.Module, Plan, Tensor] | None":
        """A tiny model of this kind with its Plan and an input, if the Plan must be checked before use."""
        return None

    def can_isolate(self) -> bool:
        """Whether the model can keep apart the documents that share a row."""
        return False

    def can_cache(self) -> bool:
        """Whether, once isolated, it needs nothing of earlier tokens but their keys and values."""
        return self.can_isolate()

    def isolate(self, model: "nn.Module") -> None:
        """Makes a model that can do so follow a batch's `token_positions` and `documents`."""

    def attention_scores(self, seq_len: int) -> int:
        """How many scores all layers and heads compute for one token, or 0 if that is not known."""
        return 0

    def cached_per_token(self) -> int:
        """How many keys' and values' elements generation keeps for one token, or 0 if that is not known."""
        return 0

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> float | None:
        """Of forward and backward, given the number of weights that a token is multiplied by."""
        return None

    def saved_settings(self) -> dict[str, Any]:
        """The settings that a checkpoint records, so that it can say which model it holds."""
        spec: Any = self
        # A copy of the same model may have any name, and a copy in a folder has no revision.
        unsaved = ["pretrained_name"] if self.revision else ["pretrained_name", "revision"]
        return {key: value for key, value in asdict(spec).items() if key not in unsaved}

    def translation(self) -> Translation | None:
        """The model's Hugging Face names, if they differ from those of its own parameters."""
        return None

    def origins(self, model: "nn.Module", keys: Collection[str]) -> dict[str, "Origin"]:
        """What each tensor of a pretrained checkpoint is made from. It leaves out those that are unused."""
        from shardtrain.models.hf.weights.stored_names import built_in_origins, transformers_origins

        if translation := self.translation():
            return built_in_origins(model, translation, self.saved_settings(), keys)
        return transformers_origins(model, keys)

    def estimated_parameters(self) -> int | None:
        """A rough count that needs no model to be built, or None if there is none."""
        return None

    def smaller(self, min_layers: int) -> Iterator[tuple[Self, str]]:
        """Ever smaller models that split in the same way, for `verify`, each with what was changed."""
        return iter(())
