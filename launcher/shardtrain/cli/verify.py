"""`shardtrain verify [OVERRIDES]`. Given a run, it hands over to replay.py."""

import logging
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from shardtrain.cli.adapting import with_layout
from shardtrain.cli.job import check_job, job_for
from shardtrain.cli.overrides import command_parser, load_config, parser_with_overrides
from shardtrain.cli.replay import replay
from shardtrain.cli.side_job import run_side_job
from shardtrain.config.layout_keys import layout_of, with_choices
from shardtrain.config.parallel_dims import describe
from shardtrain.config.schema import Config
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
    if replays := _names_a_run(arguments):
        parser = command_parser("verify")
        parser.add_argument("run", metavar="RUN", help="a run's folder, or the step's to start from")
        parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, for another layout")
    else:
        parser = parser_with_overrides("verify")
    parser.add_argument("--steps", type=int, help="how many updates to compare (default: 3, or all of a RUN)")
    flags = parser.parse_intermixed_args(arguments)
    if flags.steps is not None and flags.steps < 1:
        raise Refusal(f"--steps must be 1 or more, not {flags.steps}.")
    if replays:
        return replay(flags.run, flags.overrides, flags.steps)
    if given_ranks() is not None:
        raise Refusal("`shardtrain verify` starts its own ranks. Run it without torchrun or srun.")
    config, sizes = rehearsal(_laid_out(load_config(flags)), num_visible_gpus())
    if config.checkpoint.resume is not None:
        log.info("Starting from the initial weights, not from checkpoint.resume.")
    launch.warm_up()
    with tempfile.TemporaryDirectory() as folder:
        modules = module_folder(config.as_dict(), os.getcwd())
        request = Request(config, sizes, prepare_corpus(config), Path(folder), modules)
        log.info(f"Verifying {describe(config, sizes)}, in {config.trainer.precision} on {sizes.device}.")
        target = "shardtrain.verify.compare:verify_rank"
        steps: list[Findings] = run_side_job("verify", target, request, flags.steps or 3)
    _print_table(steps)
    _judge(steps, config.trainer.precision)
    screen.print_line("Verified: this layout computes what one plain fp32 process computes.", sys.stdout)
    return 0


def _names_a_run(arguments: list[str]) -> bool:
    """Whether the first word that is no flag, nor a flag's value, is a path and not an override."""
    words = (w for before, w in pairwise(["", *arguments]) if w[:1] != "-" and not _is_bare_flag(before))
    first = next(words, "=")
    return os.path.isdir(first) or not ("=" in first or first.startswith("~"))


def _is_bare_flag(word: str) -> bool:
    return word.startswith("-") and "=" not in word


def _laid_out(config: Config) -> Config:
    """With the layout that training would choose on this machine."""
    if not config.parallel.auto:
        return config
    modules = module_folder(config.as_dict(), os.getcwd())
    with tempfile.TemporaryDirectory() as folder:
        request = Request(config, check_job(config), prepare_corpus(config), Path(folder), modules)
        chosen = with_layout(request, job_for(request))
    return with_choices(config, layout_of(chosen.config, chosen.dims))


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
    screen.print_line("\n".join(text.table(rows)), sys.stdout)
