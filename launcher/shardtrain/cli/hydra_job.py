"""What runs inside one Hydra job, alone or in a sweep."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli.job import run_job
from shardtrain.config.adoption import restores
from shardtrain.config.compose import Composer, key_of
from shardtrain.report.run_files import replace_file
from shardtrain.run import folder as run_folder


def run_hydra_job(composer: Composer, job: DictConfig, *, requeued: bool = False) -> dict[str, Any]:
    hydra = HydraConfig.get()
    run_dir, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)

    def record_hydra() -> None:
        replace_file(
            run_dir / run_folder.HYDRA / "hydra.yaml", [OmegaConf.to_yaml({"hydra": hydra}).encode()]
        )
        run_folder.write_yaml(run_dir / run_folder.HYDRA / "overrides.yaml", overrides)

    config = composer.config(job, overrides, hydra.runtime.cwd)
    if config.lora.rank or not (restores(config, run_dir) or config.checkpoint.init_from):
        config.model.fetch()
    return run_job(
        config, run_dir, hydra.runtime.cwd, map(key_of, overrides), requeued=requeued, on_new_run=record_hydra
    )
