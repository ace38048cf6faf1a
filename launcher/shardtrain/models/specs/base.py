"""All that the launcher knows about one kind of model."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from shardtrain.core.config.settings import BelowOne, NotNegative
from shardtrain.core.config.targets import instantiate, locate
from shardtrain.core.errors import Refusal, nearest
from shardtrain.core.experts import Balance, no_router_biases, uneven_experts
from shardtrain.core.plan import Plan
from shardtrain.data.examples import Classes, ModelInfo
from shardtrain.data.hub import at_revision
from shardtrain.models.hf.files.architectures import first_tensors
from shardtrain.models.hf.files.quantization import Weight

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardtrain.core.layout import WeightSource

TRAINING_KEYS = "dropout", "router_loss", "router_bias_rate", "allow_unused"
"""The keys under `model` that are the run's own: no checkpoint sets them, and a resume may change them."""
OWN_KEYS = *TRAINING_KEYS, "quantize"
"""With the one that no checkpoint sets either, but that a resume must keep."""


class Sizes(NamedTuple):
    """Of a transformer, as its settings give them. A size that is not known is 0."""

    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_width: int = 0
    experts: int = 0
    experts_per_token: int = 0
    about_layers: str = ""
    """What a refusal calls them."""
    about_heads: str = ""

    def splits_into(self, tp: int) -> bool:
        """Several ranks may share a key-value head."""
        has_even_kv_heads = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
        return not self.heads or (self.heads % tp == 0 and has_even_kv_heads)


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
    slow_imports: ClassVar[tuple[str, ...]] = ()
    """Modules that building the model needs, and that are worth loading before the ranks are forked."""

    @property
    def head(self) -> str | None:
        """The head that a task must name to train it, or None if only its author knows."""
        return None if self.runs_user_code else "causal_lm"

    @property
    def has_classes(self) -> bool:
        """Whether its head scores classes, and not tokens."""
        return self.head not in (None, "causal_lm", "masked_lm")

    @property
    def source(self) -> str:
        """The folder that `pretrained` names, or its name on the Hub with the run's commit."""
        return at_revision(self.pretrained or "", self.revision)

    def sizes(self) -> Sizes:
        return Sizes()

    def experts_visited(self) -> int:
        """By each token in each layer of a mixture, or 0."""
        return self.sizes().experts_per_token

    def attention_scores(self, seq_len: int) -> int:
        """How many scores all layers and heads compute for one token, or 0 if that is not known."""
        return self.sizes().layers * self.sizes().heads * seq_len

    def cached_per_token(self) -> int:
        """How many keys' and values' elements generation keeps for one token, or 0 if that is not known."""
        sizes = self.sizes()
        return 2 * sizes.layers * sizes.kv_heads * sizes.head_width

    def check(self) -> None:
        """Refuses settings that no layout could use."""

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        """Refuses what the settings alone show to be impossible, before any rank starts."""
        sizes = self.sizes()
        if not sizes.splits_into(tp):
            raise Refusal(
                f"parallel.tp={tp} does not divide {sizes.about_heads}. "
                f"Try parallel.tp={nearest(min(tp, sizes.heads), sizes.splits_into)}."
            )
        if pp * virtual_stages > sizes.layers > 0:
            stages = f"parallel.pp={pp}"
            fixes = [f"parallel.pp={sizes.layers}"] if pp > sizes.layers else []
            if virtual_stages > 1:
                stages += f" × {virtual_stages} virtual stages"
                fixes.append(f"parallel.virtual_stages={max(sizes.layers // pp, 1)}")
            raise Refusal(f"{stages} is more stages than {sizes.about_layers}. Try {' '.join(fixes)}.")

    def check_experts(self, ep: int) -> None:
        """The same for the number of expert ranks."""
        if not self.experts_visited():
            raise Refusal(
                f"parallel.ep={ep} deals out the experts of a mixture, built-in or from transformers, and "
                "this model is neither. Leave it out, or try +recipe=moe."
            )
        if self.sizes().experts % ep:
            raise uneven_experts(self.sizes().experts, ep)

    def check_context(self, seq_len: int) -> None:
        """Refuses context parallelism, unless the model's tokens meet only in attention that we can serve."""
        if self.runs_user_code:
            raise Refusal(
                "parallel.cp cannot split the positions of this model. Use parallel.dp in its place."
            )

    def balance(self, model: "nn.Module") -> Balance | None:
        """The balance loss that is to be trained."""
        return None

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

    def first_weights(self, model: "nn.Module", seed: int) -> "WeightSource | None":
        """Where each rank reads its shards. With no source, the model has values."""
        from shardtrain.models.initial import seeded_weights

        distribution = getattr(model, "initial_distribution", None)
        return seeded_weights(distribution, seed) if distribution else None

    def plan(self, model: "nn.Module", tp: int = 1, pp: int = 1) -> Plan | None:
        """A Plan that is derived from the model may hold only for that many tensor and pipeline ranks."""
        return Plan.of(model)

    def tiny_copy(self, tp: int, pp: int) -> "tuple[nn.Module, Plan, Tensor] | None":
        """A tiny model of this kind with its Plan and an input, if the Plan must be checked before use."""
        return None

    def can_isolate(self) -> bool:
        """Whether the model can keep apart the documents that share a row."""
        return not self.runs_user_code

    def can_cache(self) -> bool:
        """Whether, once isolated, it needs nothing of earlier tokens but their keys and values."""
        return self.can_isolate()

    def isolate(self, model: "nn.Module") -> None:
        """Makes a model that can do so follow a batch's `token_positions` and `documents`."""

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> float | None:
        """Of forward and backward, given the number of weights that a token is multiplied by."""
        return None

    def saved_settings(self) -> dict[str, Any]:
        """The settings that a checkpoint records, so that it can say which model it holds."""
        spec: Any = self
        # A copy of the same model may have any name, and a copy in a folder has no revision.
        unsaved = ["pretrained_name"] if self.revision else ["pretrained_name", "revision"]
        return {key: value for key, value in asdict(spec).items() if key not in unsaved}

    def stored_names(self, keys: Collection[str] = ()) -> dict[str, str]:
        """For a built-in model, each parameter's name in a Hugging Face checkpoint with these keys."""
        return {}

    def hf_config(self) -> dict[str, Any]:
        """The config.json that describes the model. It is empty for a user's."""
        return {}

    def estimated_parameters(self) -> int | None:
        """A rough count that needs no model to be built, or None if there is none."""
        return None

    def smaller(self, min_layers: int) -> Iterator[tuple[Self, str]]:
        """Ever smaller models that split in the same way, for `verify`, each with what was changed."""
        return iter(())


@dataclass(kw_only=True)
class KnownSpec(ModelSpec):
    """The keys that the built-in models share with those of transformers."""

    _target_: str
    """The class."""
    pretrained: str | None = None
    """A Hugging Face name or folder with the first weights. It sets the architecture and the sizes."""
    revision: str | None = None
    """A branch, tag or commit of `pretrained` on the Hub. A run saves the commit, and stays on it."""
    pretrained_name: str | None = None
    """How an exported adapter names its base. It is filled in with `pretrained` as you typed it."""
    allow_unused: bool = False
    """Leaves out the tensors of `pretrained` that its config has no place for, instead of refusing it."""
    quantize: Literal["nf4"] | None = None
    """With LoRA, stores the frozen Linear layers and experts in 4 bits, as QLoRA does. The head stays."""
    dropout: BelowOne = 0.0
    """The dropout probability."""
    router_loss: NotNegative | None = None
    """The weight of the balance loss. Unset: the checkpoint's, or 0.01 from random weights with no bias."""
    router_bias_rate: NotNegative | None = None
    """How far a step moves the biases of a mixture's routers. Unset: 0.01 from random weights, and else 0."""

    def check(self) -> None:
        if self.router_bias_rate and not self.experts_visited():
            raise no_router_biases()
        if self.router_loss and not self.experts_visited():
            raise Refusal(
                "model.router_loss weighs the balance loss of a mixture of experts, and this model has none. "
                "Leave it out, or try model=llama model.num_experts=8."
            )

    def fetch(self) -> None:
        self._tensors()

    def _tensors(self) -> dict[str, Weight]:
        """Those of the checkpoint. There are none if the model starts from random weights."""
        return first_tensors(self.source) if self.pretrained else {}
