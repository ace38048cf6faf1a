"""`shardtrain prepare [OVERRIDES]`."""

from shardtrain.cli.overrides import load_config, parser_with_overrides
from shardtrain.core.errors import Refusal
from shardtrain.run.request import prepare_corpus


def main(arguments: list[str]) -> int:
    config = load_config(parser_with_overrides("prepare").parse_intermixed_args(arguments))
    if prepare_corpus(config) is None:
        raise Refusal("data=custom has nothing to tokenize. Give text as data.path, or just start training.")
    return 0
