"""`shardtrain export RUN OUT`."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from shardtrain.cli.finished import Finished, open_run
from shardtrain.cli.main import command_parser
from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.io.files import drafted
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.launch import signals
from shardtrain.launch.failures import from_signal
from shardtrain.precision.options import PRECISIONS, Precision
from shardtrain.run.folder import ORIGINAL

log = logging.getLogger(__name__)

_LOCK = "lock"


def main(arguments: list[str]) -> int:
    parser = command_parser("export", run="a run's folder, or a step's", out="a new or empty folder")
    parser.add_argument("--dtype", help="fp32, fp16 or bf16 (default: fp32 for all that was trained)")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapter for peft, unmerged")
    flags = parser.parse_intermixed_args(arguments)
    if flags.dtype not in (None, *PRECISIONS.values()):
        checked(Precision, flags.dtype, "--dtype")
    out = Path(flags.out).expanduser().resolve()
    run = open_run(["export", *arguments], Path(flags.run), flags.overrides, uses=("model", "data.tokenizer"))
    assert run.checkpoint is not None
    if flags.adapter and not run.config.lora.rank:
        raise Refusal(
            f"{flags.run} was trained without lora.rank, so it has no adapter. Leave out --adapter."
        )
    tokenizer = _tokenizer(run)
    with _all_or_nothing(out) as folder:
        # Only now, so that refusals do not wait for torch.
        from shardtrain.inference.adapter_export import export_adapter
        from shardtrain.inference.exporting import export

        write = export_adapter if flags.adapter else export
        write(run, run.checkpoint, tokenizer, PRECISIONS.get(flags.dtype, flags.dtype), folder)
    log.info(f"Exported step {run.checkpoint.step} to {out}")
    return 0


def _tokenizer(run: Finished) -> Tokenizer | None:
    """A run on token files kept none. Its config may name one, which need not exist."""
    try:
        if name := run.tokenizer_name:
            return load_tokenizer(name)
    except Refusal:
        if "data.tokenizer" in run.typed or run.tokenizer_folder:
            raise
    if isinstance(run.config.data, TextSettings) and not list((run.run_dir / ORIGINAL).glob("*/tokenizer*")):
        log.warning("This run has no tokenizer to export. To add one: data.tokenizer=NAME_OR_FOLDER")
    return None


@contextmanager
def _all_or_nothing(out: Path) -> Iterator[Path]:
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise Refusal(f"{out} is there already, and nothing is overwritten. Name a new or empty folder.")
        out.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(out.parent)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    except OSError as error:
        raise Refusal(f"Cannot write {out}: {error.strerror}. Name another folder.") from error
    try:
        # Made inside the private folder, so that it has the usual permissions.
        with FileLock(scratch / _LOCK), signals.catching(_stop), drafted(out, scratch / "export") as folder:
            folder.mkdir()
            yield folder
            for file in folder.glob("*.safetensors"):
                file.chmod(folder.stat().st_mode & 0o666)
    except (OSError, SafetensorError) as error:
        raise ShardtrainError(
            f"Cannot write {out}: {error}. Free some space, or name another folder."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _stop(signal_number: int) -> None:
    raise from_signal(signal_number, "before the export was complete, so nothing was written").error()


def _remove_abandoned(parent: Path) -> None:
    """SIGKILL leaves an export's scratch folder behind, but frees its lock."""
    for folder in parent.glob(".*.partial-*/export"):
        with suppress(OSError), FileLock(folder.with_name(_LOCK), timeout=0):
            shutil.rmtree(folder.parent)
            log.info(f"Removed {folder.parent}, which an export that was killed left behind.")
