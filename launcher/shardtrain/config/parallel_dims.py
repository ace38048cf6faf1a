"""Settles what `auto` means, and refuses sizes that do not fit together."""

import math
from dataclasses import dataclass, replace

from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal, nearest
from shardtrain.data.sample.batching import FEWEST_PIECES, MICRO_BATCHES_PER_STAGE
from shardtrain.tasks.model_loss import ModelLoss

# Enough work to fill the device, and little enough that activations stay a small part of memory.
_TOKENS_PER_MICRO_BATCH = {"cpu": 1024, "cuda": 8192}
# A pretrained model is wide enough to keep a CPU busy with fewer, and keeps a megabyte or more for each.
_TOKENS_FOR_PRETRAINED_ON_CPU = 512
_SAMPLES_PER_MICRO_BATCH = 64


@dataclass(frozen=True)
class ParallelDims:
    device: str
    dp: int
    tp: int
    pp: int
    virtual_stages: int
    micro_batch_size: int
    idle_gpus: int = 0
    """Those that `parallel.dp=auto` could not put to work."""
    cp: int = 1
    ep: int = 1
    is_elastic: bool = False
    """Whether dp is whatever torchrun or srun started, which need not divide the batch."""
    recompute: bool = False

    @property
    def data_ranks(self) -> int:
        """Those that hold the same weights, and that ZeRO shards them over."""
        return self.dp * self.cp

    @property
    def world_size(self) -> int:
        return self.data_ranks * self.tp * self.pp


def arrange(config: Config, num_gpus: int, given_ranks: int | None = None) -> ParallelDims:
    """`num_gpus` are those visible on this host. `given_ranks` were started by torchrun or srun."""
    _check_policies(config)
    parallel = config.parallel
    virtual_stages = _virtual_stages(config)
    _check_model(config, virtual_stages)
    device = config.trainer.device if config.trainer.device != AUTO else "cuda" if num_gpus else "cpu"
    if device == "cuda" and not num_gpus:
        raise Refusal(
            "trainer.device=cuda, but torch sees no GPU. `shardtrain doctor` says why; "
            "trainer.device=cpu trains without one."
        )
    dp = _data_ranks(config, num_gpus if device == "cuda" else None, given_ranks)
    _check_data_ranks(config, dp)
    fills_gpus = device == "cuda" and parallel.dp == AUTO and given_ranks is None
    idle_gpus = num_gpus - dp * parallel.ranks_per_sample if fills_gpus else 0
    is_elastic = parallel.dp == AUTO and given_ranks is not None
    sizes = dp, parallel.tp, parallel.pp, virtual_stages, _micro_batch_size(config, dp, device, is_elastic)
    recompute = config.trainer.recompute is True
    return ParallelDims(device, *sizes, idle_gpus, parallel.cp, parallel.ep, is_elastic, recompute=recompute)


def on_ranks_left(config: Config, given_ranks: int) -> Config:
    """For a job that was started again with another number of ranks than its layout has."""
    parallel = config.parallel
    dp = max(given_ranks // parallel.ranks_per_sample, 1)
    if parallel.dp != dp:
        parallel = replace(parallel, dp=AUTO, replicas=math.gcd(parallel.replicas, dp * parallel.cp))
    return replace(config, parallel=parallel)


def with_micro_batch(dims: ParallelDims, config: Config) -> ParallelDims:
    """Once the data has decided how long a sample is."""
    return replace(dims, micro_batch_size=_micro_batch_size(config, dims.dp, dims.device, dims.is_elastic))


def describe(config: Config, dims: ParallelDims, *, by_tokens: bool = False) -> str:
    """`by_tokens` says that micro-batches are filled with records by their tokens."""
    parallel, trainer = config.parallel, config.trainer
    num_micro_batches = -(-trainer.batch_size // (dims.dp * dims.micro_batch_size))
    with_weights = " with weights" if trainer.offload_params else ""
    context = f" × cp {dims.cp}" if dims.cp > 1 else ""
    parts = {
        f"dp {dims.dp}{context} × tp {dims.tp} × pp {dims.pp}": True,
        f"ep {dims.ep}": dims.ep > 1,
        f"ZeRO-{parallel.zero}": True,
        f"{parallel.replicas} replicas": parallel.zero and parallel.replicas > 1,
        "sequence parallel": parallel.sequence and parallel.tp > 1,
        parallel.schedule: parallel.pp > 1,
        f"{dims.virtual_stages} virtual stages": dims.virtual_stages > 1,
        f"offload {trainer.offload}{with_weights}": trainer.offload != "none",
        "recompute": dims.recompute,
        "bitwise": trainer.bitwise,
        f"{num_micro_batches} × {dims.micro_batch_size} samples a rank": not by_tokens,
        f"up to {dims.micro_batch_size * (config.data.sample_length or 0):,} tokens a pass": by_tokens,
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def _check_policies(config: Config) -> None:
    trainer = config.trainer
    lacks = {"parallel.zero=3": config.parallel.zero < 3, "trainer.offload=cpu": trainer.offload == "none"}
    if trainer.offload_params and (missing := " ".join(filter(lacks.get, lacks))):
        raise Refusal(f"trainer.offload_params=true offloads ZeRO-3's weights too. Add {missing}.")
    if trainer.bitwise and trainer.compile:
        raise Refusal(
            "trainer.compile=true builds its kernels from the shapes that a rank happens to see first, so it "
            "cannot give the same bits on every layout. Leave out that, or trainer.bitwise=true."
        )
    if trainer.tokens and not config.data.sample_length:
        raise Refusal("trainer.tokens cannot count the tokens of data=custom. Give trainer.epochs or .steps.")
    if isinstance(config.objective, ModelLoss) and not config.model.runs_user_code:
        raise Refusal(
            "With data=custom the model must return its own loss, and the built-in ones return logits. "
            "Add model=custom model._target_=..., name an objective, or give token files as data.path."
        )


def _virtual_stages(config: Config) -> int:
    parallel = config.parallel
    if parallel.schedule == "1f1b" and parallel.virtual_stages not in (AUTO, 1):
        raise Refusal(
            f"parallel.virtual_stages={parallel.virtual_stages} contradicts parallel.schedule=1f1b, "
            "which runs one stage a rank. Add parallel.schedule=interleaved."
        )
    if parallel.pp == 1:
        return 1
    if isinstance(parallel.virtual_stages, int):
        return parallel.virtual_stages
    return 2 if parallel.schedule == "interleaved" else 1


def _check_model(config: Config, virtual_stages: int) -> None:
    model, data, tp, pp = config.model, config.data, config.parallel.tp, config.parallel.pp
    if data.sample_length and config.parallel.sequence and data.sample_length % tp:
        raise Refusal(
            f"parallel.sequence=true needs parallel.tp={tp} to divide data.seq_len={data.sample_length}. "
            f"Try data.seq_len={nearest(data.sample_length, lambda n: n % tp == 0)}."
        )
    model.check_layout(tp, pp, virtual_stages, data.sample_length)
    if config.parallel.ep > 1:
        model.check_experts(config.parallel.ep)
    if config.parallel.cp > 1 and (model.head not in ("causal_lm", "reward") or not data.sample_length):
        raise Refusal(
            "parallel.cp splits the positions of text, for a built-in or transformers' causal language "
            "model. This run has another kind of model or data. Use parallel.dp in its place."
        )


def _check_data_ranks(config: Config, dp: int) -> None:
    parallel, ranks = config.parallel, dp * config.parallel.cp
    named = f"parallel.dp={dp}" + (f" × parallel.cp={parallel.cp}" if parallel.cp > 1 else "")
    if parallel.zero and ranks % parallel.replicas:
        raise Refusal(
            f"parallel.replicas={parallel.replicas} does not divide {named}. "
            f"Try parallel.replicas={nearest(parallel.replicas, lambda n: ranks % n == 0)}."
        )
    if ranks % parallel.ep:
        raise Refusal(
            f"parallel.ep={parallel.ep} takes its ranks from {named}, and must divide that. "
            f"Try parallel.dp={parallel.smallest_dp}, or a smaller parallel.ep."
        )


def _data_ranks(config: Config, num_gpus: int | None, given_ranks: int | None) -> int:
    parallel, available = config.parallel, given_ranks or num_gpus
    dp, cp, tp, pp, others = parallel.dp, parallel.cp, parallel.tp, parallel.pp, parallel.ranks_per_sample
    fewest = parallel.smallest_dp
    if available is None:
        return dp if isinstance(dp, int) else fewest
    ranks = dp if isinstance(dp, int) else max(available // others, 1)
    if dp == AUTO and given_ranks is None:
        # The batch is the experiment and the layout is not, so auto uses fewer ranks if it must.
        size = config.trainer.micro_batch_size
        if config.trainer.bitwise:
            size = _micro_batch_size(config, 1, "cuda", is_elastic=False)
        count = config.trainer.batch_size // (size if isinstance(size, int) else 1)
        options = range(fewest, ranks + 1, fewest)
        ranks = max((n for n in options if count % n == 0 and count // n >= pp), default=fewest)
    needed = ranks * others
    if needed == available or (needed < available and given_ranks is None):
        return ranks
    there = f"the launcher started {available}" if given_ranks else f"{available} GPUs are visible"
    if available % others == 0 or (given_ranks is None and available > others):
        fix = f"Try parallel.dp={available // others}"
    else:
        fix = f"Make {'parallel.cp × ' * (cp > 1)}parallel.tp × parallel.pp divide {available}"
    rehearse = "" if given_ranks else ", or rehearse with trainer.device=cpu"
    sizes = f"parallel.dp={ranks}{f' × cp={cp}' * (cp > 1)} × tp={tp} × pp={pp}"
    raise Refusal(f"{sizes} is {needed} ranks, but {there}. {fix}{rehearse}.")


def _micro_batch_size(config: Config, dp: int, device: str, is_elastic: bool) -> int:
    batch, given, pp = config.trainer.batch_size, config.trainer.micro_batch_size, config.parallel.pp
    schedule = config.parallel.schedule

    def fits(size: int) -> bool:
        count, left = divmod(batch, dp * size)
        return not left and count >= pp and (schedule == "1f1b" or count % pp == 0)

    small_divisors = [n for n in range(1, math.isqrt(batch) + 1) if batch % n == 0]
    divisors = sorted({size for n in small_divisors for size in (n, batch // n)})
    sizes = list(filter(fits, divisors))
    most = batch // (dp * pp * MICRO_BATCHES_PER_STAGE) if pp > 1 else -(-batch // dp)
    # In these two cases, ranks that run out of micro-batches make idle passes.
    if config.trainer.bitwise:
        sizes, most, dp, pp = divisors, batch // FEWEST_PIECES, 1, 1
    elif is_elastic and not (sizes if given == AUTO else given in sizes):
        sizes, dp, pp = divisors, 1, 1
    if isinstance(given, int) and given in sizes:
        return given
    if given == AUTO and sizes:
        limit = _SAMPLES_PER_MICRO_BATCH
        if config.data.sample_length:
            is_wide = device == "cpu" and config.model.pretrained
            tokens = _TOKENS_FOR_PRETRAINED_ON_CPU if is_wide else _TOKENS_PER_MICRO_BATCH[device]
            limit = tokens * config.parallel.cp // config.data.sample_length
        return max((size for size in sizes if size <= min(limit, most)), default=sizes[0])

    size = given if isinstance(given, int) else 1
    if batch % (dp * size):
        factors = {f"parallel.dp={dp}": dp > 1, f"trainer.micro_batch_size={size}": given != AUTO}
        fault = f"trainer.batch_size={batch} is not a multiple of {' × '.join(filter(factors.get, factors))}"
    else:
        needs = f"at least {pp}" if schedule == "1f1b" else f"a multiple of {pp}"
        fault = (
            f"parallel.pp={pp} with the {schedule} schedule needs {needs} micro-batches a rank, "
            f"and trainer.batch_size={batch} gives {batch // (dp * size)}"
        )
    # The batches that fit are multiples of this unit, with at least a micro-batch for each stage.
    unit = dp * size * (1 if schedule == "1f1b" else pp)
    fixes = [f"trainer.batch_size={max((batch + (unit - 1) // 2) // unit * unit, dp * size * pp)}"]
    if sizes:
        fixes.insert(0, f"trainer.micro_batch_size={min(sizes, key=lambda n: abs(n - size))}")
    raise Refusal(f"{fault}. Try {' or '.join(fixes)}.")
