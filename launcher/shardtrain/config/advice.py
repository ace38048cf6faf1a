"""Warnings about settings that are valid but do not do what the user meant."""

from collections.abc import Iterable, Iterator

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.data.checks import unused_keys
from shardtrain.data.settings import TextSettings
from shardtrain.optim.settings import ScheduleSettings


def warnings_for(config: Config, dims: ParallelDims, overridden: Iterable[str]) -> Iterator[str]:
    """`overridden` holds the keys that the user set on the command line."""
    idle = _idle_keys(config, dims)
    for key in dict.fromkeys(overridden):
        if reason := idle.get(key) or idle.get(key.partition(".")[0]):
            yield f"{key} has no effect: {reason}."
    if dims.idle_gpus:
        yield (
            f"parallel.dp=auto leaves {dims.idle_gpus} GPUs idle: beside parallel.tp and parallel.pp, "
            f"trainer.batch_size={config.trainer.batch_size} splits evenly over only {dims.dp}."
        )
    if config.trainer.bitwise and (pieces := config.trainer.batch_size // dims.micro_batch_size) < dims.dp:
        yield (
            f"trainer.bitwise=true cuts the batch into {pieces} pieces, so {dims.dp - pieces} data ranks "
            "have none. A run with a smaller trainer.micro_batch_size has more pieces."
        )
    schedule, steps = config.lr_schedule, config.trainer.steps
    if isinstance(schedule, ScheduleSettings) and steps and (schedule.warmup_steps or 0) > steps:
        yield (
            f"lr_schedule.warmup_steps={schedule.warmup_steps} is longer than trainer.steps={steps}, "
            "so the learning rate never reaches optimizer.lr."
        )


def _idle_keys(config: Config, dims: ParallelDims) -> dict[str, str]:
    parallel, data = config.parallel, config.data
    has_validation = data.validates()
    cases = [
        (config.trainer.precision != "fp16", "only trainer.precision=fp16 scales the loss", ["scaler"]),
        (
            dims.data_ranks == 1 and not config.trainer.offload_params,
            "with parallel.dp=1 there is no other rank to share the state with",
            ["parallel.zero"] if parallel.zero else [],
        ),
        (not parallel.auto, "it bounds parallel.auto=true", ["parallel.ranks", "parallel.pinned"]),
        (dims.device == "cpu", "the run has no GPU", ["parallel.interconnect"]),
        (parallel.zero == 0, "with parallel.zero=0 every rank is a replica", ["parallel.replicas"]),
        (config.trainer.offload != "disk", "trainer.offload is not disk", ["trainer.offload_dir"]),
        (parallel.tp == 1, "parallel.tp is 1", ["parallel.sequence"] if parallel.sequence else []),
        (parallel.pp == 1, "parallel.pp is 1", ["parallel.schedule", "parallel.virtual_stages"]),
        (
            not (config.model.dropout or config.model.runs_user_code),
            "model.dropout is 0",
            ["trainer.attention_dropout"],
        ),
        (not config.model.experts_visited(), "the model has no experts", ["model.experts_per_token"]),
        (config.lookahead.k == 0, "lookahead.k=0 turns Lookahead off", ["lookahead.alpha"]),
        (config.checkpoint.every == 0, "checkpoint.every=0 saves nothing", ["checkpoint.keep"]),
        (config.trainer.eval_every == 0, "trainer.eval_every=0 validates only once", ["trainer.patience"]),
        (not has_validation, "there is no validation data", ["trainer.eval_every", "trainer.eval_samples"]),
    ]
    idle = {key: reason for applies, reason, keys in cases if applies for key in keys}
    if isinstance(data, TextSettings):
        idle |= {f"data.{key}": reason for key, reason in unused_keys(data).items()}
        task_keys = getattr(config.objective, "data_keys", None)
        if task_keys is not None and "chat_template" not in task_keys:
            idle["data.chat"] = "the objective reads no prompts or conversations"
        if "tokenizer" in (task_keys or ()):
            # Such a task takes a token of its own from the tokenizer, even when the data is token files.
            idle.pop("data.tokenizer", None)
    elif data.val_dataset is not None:
        idle["data.val_fraction"] = "data.val_dataset gives the validation data"
    return idle
