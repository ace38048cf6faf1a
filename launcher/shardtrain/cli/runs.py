"""`shardtrain runs [FOLDER ...] [--out FILE]`."""

import os
from pathlib import Path

from shardtrain.cli.main import bare_parser
from shardtrain.core.errors import Refusal
from shardtrain.report import screen, text
from shardtrain.report.comparison import differences, listing, write_comparison
from shardtrain.run.overview import find_runs, overview

_USUAL_FOLDERS = "outputs", "multirun"
_PAGE = Path("shardtrain-runs.html")


def main(arguments: list[str]) -> int:
    parser = bare_parser("runs")
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="a run, or a folder of runs")
    parser.add_argument("--out", type=Path, help=f"compare them, in this page (default: {_PAGE})")
    flags = parser.parse_intermixed_args(arguments)
    folders = flags.folders or list(filter(os.path.isdir, _USUAL_FOLDERS))
    found = {os.path.realpath(run): run for name in folders for run in find_runs(Path(name).expanduser())}
    if not found:
        places = " or ".join(flags.folders or _USUAL_FOLDERS)
        raise Refusal(f"There is no run in {places}. Name a run, or a folder of runs.")
    runs = sorted(map(overview, found.values()), key=lambda run: run.started)
    lines = text.table(listing(runs))
    lines += [f"#{number}: {fault}" for number, run in enumerate(runs, 1) for fault in run.faults]
    if len(flags.folders) > 1 or flags.out:
        write_comparison(path := (flags.out or _PAGE).expanduser(), runs)
        table = differences(runs)
        lines += ["", *(text.table(table) if table[1:] else ["No setting differs."]), "", f"Curves: {path}"]
    screen.print_line("\n".join(lines))
    return 0
