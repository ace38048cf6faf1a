"""The table of a mixture's sources."""

from shardtrain.data.corpus import Corpus
from shardtrain.report import text


def source_table(corpus: Corpus, epochs: dict[str, float] | None) -> list[str]:
    """`epochs` is how often the run goes through each source, if that is known."""
    rows = [["source", "tokens", "held out", "share", "epochs"]]
    for part in corpus.parts:
        sizes = f"{part.train.num_tokens:,}", f"{part.val.num_tokens if part.val else 0:,}"
        passes = "-" if epochs is None else f"{epochs.get(part.name, 0):.4g}"
        rows.append([part.name, *sizes, f"{float(100 * part.share):.4g}%", passes])
    return text.table(rows, right=range(1, 5))
