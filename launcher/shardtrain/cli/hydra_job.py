"""What runs inside one Hydra job, alone or in a sweep."""

import logging
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli.job import run_job
from shardtrain.config.adoption import restores
from shardtrain.config.compose import Composer
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.core.io.environment import concealed, shell_command
from shardtrain.models.hf.files.architectures import has_only_settings
from shardtrain.run import folder as run_folder
from shardtrain.run.saved import continued_config
from shardtrain.run.user_modules import module_folder

log = logging.getLogger(__name__)


def typed_overrides() -> list[str]:
    """Those of the present job. Reading them one by one would fill in their interpolations."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return list(overrides)


def run_hydra_job(composer: Composer, job: DictConfig, *, requeued: bool = False) -> dict[str, Any]:
    hydra = HydraConfig.get()
    run_dir, overrides = Path(hydra.runtime.output_dir), typed_overrides()

    def record_hydra() -> None:
        settings = concealed({"hydra": OmegaConf.to_container(hydra, enum_to_str=True)})
        run_folder.write_yaml(run_dir / run_folder.HYDRA / "hydra.yaml", settings)
        run_folder.write_yaml(run_dir / run_folder.HYDRA / "overrides.yaml", overrides)

    resume = OmegaConf.select(job, "checkpoint.resume", throw_on_resolution_failure=False)
    continued = continued_config(resume, run_dir, hydra.runtime.cwd)
    config = composer.config(job, overrides, hydra.runtime.cwd, continued)
    reads_first_weights = not (restores(config, run_dir) or config.checkpoint.init_from)
    if reads_first_weights:
        _check_has_weights(config)
    if reads_first_weights or config.lora.rank:
        config.model.fetch()
    modules = module_folder(config.as_dict(), hydra.runtime.cwd)
    command = shell_command(["shardtrain", *composer.flags, *overrides])
    return run_job(config, run_dir, modules, overrides, command, requeued=requeued, on_new_run=record_hydra)


def _check_has_weights(config: Config) -> None:
    """A folder with only a config.json describes a model to pre-train, and is no base for a fine-tune."""
    name, is_asked = config.model.pretrained, config.checkpoint.from_scratch
    if not (name and has_only_settings(name)):
        if is_asked and name:
            raise Refusal(
                f"checkpoint.from_scratch=true, but model.pretrained={name} has weights. "
                "Name a folder with only its config.json and its tokenizer."
            )
        return
    has_answers = any(getattr(config.data, key, None) for key in ("completion_field", "label_field"))
    if is_asked is False or (is_asked is None and (config.lora.rank or has_answers)):
        raise Refusal(
            f"model.pretrained={name} has a config.json and no weights, so there is nothing to fine-tune. "
            "Copy or download it again. To train from random weights, add checkpoint.from_scratch=true."
        )
    log.warning(f"{name} has a config.json and no weights, so training starts from random ones.")
