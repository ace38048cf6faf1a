"""`shardtrain verify [OVERRIDES]`. Given a run, it hands over to replay.py."""

import logging
import os
import tempfile
from itertools import pairwise
from pathlib import Path

from shardtrain.cli.job import check_job
from shardtrain.cli.main import check_flags, command_parser
from shardtrain.cli.ranks import run_side_job, with_layout
from shardtrain.cli.replay import replay
from shardtrain.config.compose import load_config
from shardtrain.config.layout_keys import layout_of
from shardtrain.config.parallel_dims import describe
from shardtrain.core.config.settings import Count
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch import job as launch
from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.gpus import num_visible_gpus
from shardtrain.report import screen, text
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.run.user_modules import module_folder
from shardtrain.verify.findings import TOLERANCES, Findings
from shardtrain.verify.shrink import rehearsal

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    replays = _names_a_run(arguments)
    paths = {"run": "a run's folder, or the step's to start from"} if replays else {}
    parser = command_parser("verify", **paths)
    parser.add_argument("--steps", type=int, help="how many updates to compare (default: 3, or all of a RUN)")
    flags = parser.parse_intermixed_args(arguments)
    check_flags(flags, steps=Count)
    if replays:
        return replay(flags.run, flags.overrides, flags.steps)
    if given_ranks() is not None:
        raise Refusal("`shardtrain verify` starts its own ranks. Run it without torchrun or srun.")
    config = load_config(flags.overrides, flags.config_dir)
    modules = module_folder(config.as_dict(), os.getcwd())
    with tempfile.TemporaryDirectory() as folder:
        if config.parallel.auto:
            # The layout that training would choose on this machine.
            request = Request(config, check_job(config), prepare_corpus(config), Path(folder), modules)
            chosen = with_layout(request)
            config = config.with_values(layout_of(chosen.config, chosen.dims))
        config, sizes = rehearsal(config, num_visible_gpus())
        if config.checkpoint.resume is not None:
            log.info("Starting from the initial weights, not from checkpoint.resume.")
        launch.warm_up()
        request = Request(config, sizes, prepare_corpus(config), Path(folder), modules)
        log.info(f"Verifying {describe(config, sizes)}, in {config.trainer.precision} on {sizes.device}.")
        target = "shardtrain.verify.compare:verify_rank"
        steps: list[Findings] = run_side_job("verify", target, request, flags.steps or 3)
    _print_table(steps)
    _judge(steps, config.trainer.precision)
    screen.print_line("Verified: this layout computes what one plain fp32 process computes.")
    return 0


def _names_a_run(arguments: list[str]) -> bool:
    """Whether the first word that is no flag, nor a flag's value, is a path and not an override."""
    for before, word in pairwise(["", *arguments]):
        if not word.startswith("-") and (not before.startswith("-") or "=" in before):
            return os.path.isdir(word) or not ("=" in word or word.startswith("~"))
    return False


def _judge(steps: list[Findings], precision: str) -> None:
    for findings in steps:
        if mismatches := findings.mismatches(TOLERANCES[precision]):
            message = f"Mismatch at step {findings.step}: {'; '.join(mismatches)}."
            if findings.rounding.hides_faults:
                other = "other data" if precision == "fp32" else "trainer.precision=fp32"
                message += (
                    f" Rounding to {precision} alone moves a gradient of this model by "
                    f"{_most_rounding([findings]):.0%}, so the layout may be sound. Verify it with {other}."
                )
            raise ShardtrainError(message)
    if most := _most_rounding(steps):
        log.info(f"The limits allow for rounding, which alone moves a gradient of this model by {most:.1e}.")


def _most_rounding(steps: list[Findings]) -> float:
    return max((moved for findings in steps for moved in findings.rounding.gradients.values()), default=0)


def _print_table(steps: list[Findings]) -> None:
    rows = [["step", "loss", "diff", "grad norm", "diff", "zeros", "diff", "worst update", "worst gradient"]]
    for findings in steps:
        worst = max(findings.gradients, key=findings.gradients.__getitem__)
        rows.append(
            [
                str(findings.step),
                *(f"{findings.loss.layout:.6f}", f"{findings.loss.difference:.1e}"),
                *(f"{findings.norm.layout:.6f}", f"{findings.norm.difference:.1e}"),
                *(f"{findings.zeros.layout}", f"{findings.zeros.layout - findings.zeros.plain}"),
                f"{max(findings.updates.values()):.1e}",
                f"{findings.gradients[worst]:.1e} {worst}",
            ]
        )
    screen.print_line("\n".join(text.table(rows)))
