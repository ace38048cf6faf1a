"""`make test-families`: holds every causal type against transformers, and writes the table in the manual.

With types as arguments, it runs only those and rewrites only their rows.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/reference/families.md"
MARK = "<!-- make test-families writes everything below. -->"
LAYOUTS = {
    "tp=2": "parallel.tp=2",
    "with sequence": "parallel.tp=2 parallel.sequence=true",
    "pp=2": "parallel.pp=2",
    "ZeRO-3": "parallel.dp=2 parallel.zero=3",
    "cp=2": "parallel.cp=2",
    "ep=2": "parallel.dp=2 parallel.ep=2",
    "dropout": "dropout",
}
GOAL = 90
_SPLITS = {"heads": "heads", "row": "MLP", "experts": "experts", "gathered": "gathered"}


def run_types(root, kinds):
    """On each of two ranks. Rows go to a file one by one, so that a crash loses only the type at fault."""
    import gc
    import shutil

    import torch.distributed as dist

    from models.families.trial import try_family

    for kind in kinds:
        # Otherwise every collection would walk through all that torch and transformers have imported.
        gc.collect()
        gc.freeze()
        results = try_family(root, kind, LAYOUTS.values())
        if dist.get_rank() > 0:
            continue
        if isinstance(results, str):
            row, details = ["untested"] * len(LAYOUTS) + [""], [results]
        else:
            split = ", ".join(word for style, word in _SPLITS.items() if style in results[0].split)
            row = [result.verdict for result in results] + [split]
            details = dict.fromkeys(result.detail for result in results if result.detail)
        print(kind, *row, *(f"\n    {detail}" for detail in details), flush=True)
        with open(Path(root, "rows"), "a") as file:
            print(json.dumps([kind, row]), file=file)
        shutil.rmtree(Path(root, kind), ignore_errors=True)


def sweep(kinds):
    from models.families.trial import write_tokens
    from support.ranks import on_ranks

    rows = {}
    with tempfile.TemporaryDirectory() as root:
        write_tokens(root)
        (log := Path(root, "rows")).touch()
        # In batches, because `on_ranks` takes ten minutes without an end for a hang.
        while left := [kind for kind in kinds if kind not in rows][:35]:
            crash = None
            try:
                on_ranks(2, run_types, root, left)
            except AssertionError as error:
                crash = error
            rows |= dict(map(json.loads, log.read_text().splitlines()))
            if crash:
                culprit = next(kind for kind in left if kind not in rows)
                rows[culprit] = ["wrong"] * len(LAYOUTS) + [""]
                print(f"{culprit} ended its ranks: {crash}", flush=True)
    return rows


def read_rows():
    lines = re.findall(r"^\| `(.+)` \|(.*)\|$", PAGE.read_text().partition(MARK)[2], re.MULTILINE)
    return {
        kind: [cell.strip() for cell in cells.split("|")]
        for kinds, cells in lines
        for kind in kinds.split("`, `")
    }


def write_rows(rows, version):
    def line(*cells):
        return f"| {' | '.join(cells)} |"

    def counts(verdict):
        return [str(sum(row[column] == verdict for row in rows.values())) for column in range(len(LAYOUTS))]

    alike = defaultdict(list)
    for kind, row in sorted(rows.items()):
        alike[tuple(row)].append(f"`{kind}`")
    verdicts = [
        v for v in ("exact", "refused", "differs", "untested", "wrong") if any(v in r for r in rows.values())
    ]
    lines = [
        f"\n\nOf {len(rows)} causal types in transformers {version}:\n",
        line("", *LAYOUTS),
        "|---" * (len(LAYOUTS) + 1) + "|",
        *(line(verdict, *counts(verdict)) for verdict in verdicts),
        "",
        line("Types", *LAYOUTS, "tp splits"),
        "|---" * (len(LAYOUTS) + 2) + "|",
        *(
            line(", ".join(kinds), *row)
            for row, kinds in sorted(alike.items(), key=lambda item: -len(item[1]))
        ),
    ]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


def main(kinds):
    import transformers

    from models.families.tiny_models import CAUSAL_TYPES

    found = sweep(kinds or CAUSAL_TYPES)
    rows = (read_rows() if kinds else {}) | found
    write_rows(rows, transformers.__version__)
    exact = {name: sum(row[n] == "exact" for row in rows.values()) for n, name in enumerate(LAYOUTS)}
    wrong = [kind for kind, row in rows.items() if "wrong" in row]
    print(f"Exact: {exact}. Wrong: {', '.join(wrong) or 'none'}.")
    return int(bool(wrong) or min(exact["tp=2"], exact["pp=2"]) < GOAL)


if __name__ == "__main__":
    sys.path[0] = str(ROOT / "tests")
    os.environ.update(SHARDTRAIN_CACHE=str(ROOT / ".test_cache"), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    sys.exit(main(sys.argv[1:]))
