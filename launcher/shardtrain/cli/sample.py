"""`shardtrain sample RUN --prompt TEXT`."""

import argparse
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from shardtrain.cli.finished import open_run, run_parser, tokenizer_name
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Tokenizer, load_tokenizer
from shardtrain.data.settings import TextSettings, apply_template
from shardtrain.report import screen, text

log = logging.getLogger(__name__)

_USES = ("model", "data.tokenizer", "data.template", "trainer.device")


def main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    run, checkpoint = open_run(["sample", *arguments], flags, uses=_USES)
    data = run.config.data
    if not isinstance(data, TextSettings):
        raise Refusal(f"{flags.run} was trained with data=custom, so it has no text to sample.")
    if (name := tokenizer_name(run)) is None:
        raise Refusal(
            f"{flags.run} has no tokenizer, so its tokens cannot become text. "
            "Name the one that made them: data.tokenizer=NAME_OR_FOLDER."
        )
    tokenizer, prompt = load_tokenizer(name), flags.prompt
    if data.prompt_field is not None:
        if data.template.count("{completion}") != 1:
            raise Refusal(f"data.template={data.template!r} must hold {{prompt}} and then {{completion}}.")
        prompt, _ = apply_template(data.template, prompt)
    ids = tokenizer.encode(prompt) or [tokenizer.end_of_text_id]
    context = _context(run.config, data, ids, flags.max_tokens)

    # Only now, so that refusals do not wait for torch.
    from shardtrain.inference.generation import Sampling, generate
    from shardtrain.inference.trained import device_for, trained_model

    model = trained_model(run, checkpoint).to(device_for(run))
    sampling = Sampling(flags.temperature, flags.top_k, flags.seed % 2**63, tokenizer.vocab_size)
    drawn = islice(generate(run.config.model, model, ids, context, sampling), flags.max_tokens)
    output = screen.console_on(sys.stdout).file
    output.write(text.inert(prompt))
    for piece in _pieces(tokenizer, ids, takewhile(lambda token: token != tokenizer.end_of_text_id, drawn)):
        output.write(text.inert(piece))
    output.write("\n")
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = run_parser("sample")
    parser.add_argument("--prompt", default="", help="the text to go on from, inside the run's data.template")
    parser.add_argument("--max-tokens", type=int, default=100, help="default: 100")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)")
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    flags = parser.parse_intermixed_args(arguments)
    for flag, value, least in (
        ("--max-tokens", flags.max_tokens, 1),
        ("--top-k", flags.top_k, 1),
        ("--temperature", flags.temperature, 0),
    ):
        if value is not None and not least <= value < math.inf:
            raise Refusal(f"{flag} must be {least} or more, not {value}.")
    return flags


def _context(config: Config, data: TextSettings, prompt: list[int], max_tokens: int) -> int | None:
    """How many tokens the model may see at once. Says where the prompt or the answer does not fit."""
    model = config.model
    context = data.seq_len if model.runs_user_code else model.context_length
    if model.vocab_size is not None and max(prompt) >= model.vocab_size:
        raise Refusal(
            f"The prompt starts or goes on with token {max(prompt)}, beyond "
            f"model.vocab_size={model.vocab_size}. Give a --prompt in the text that it was trained on."
        )
    if not model.pretrained and data.seq_len < min(len(prompt) + max_tokens - 1, context or 0):
        log.warning(f"Positions past data.seq_len={data.seq_len} were never trained.")
    if context and len(prompt) > context:
        log.warning(f"The prompt has {len(prompt):,} tokens, and the model sees only the last {context:,}.")
    return context


def _pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decodes in context: a token may hold part of a character, or owe its space to the one before."""
    ids, whole = list(prompt), tokenizer.decode(prompt)
    shown = len(whole)
    for token in tokens:
        ids.append(token)
        whole = tokenizer.decode(ids)
        if not whole.endswith("\ufffd"):
            yield whole[shown:]
            shown = len(whole)
    yield whole[shown:]
