"""The samples of all of a corpus's parts as one dataset, and the micro-batches that they make."""

import bisect
from collections.abc import Sequence
from itertools import accumulate

from shardtrain.core.batches.batch import Batch, TokenCoordinates
from shardtrain.core.batches.shared_prompts import borrowings
from shardtrain.data.corpus import Corpus
from shardtrain.data.examples import Example, ExampleBuilder
from shardtrain.data.sample.places import token_places
from shardtrain.data.sample.rows import Row, Shape, collated, row_of, rows_of
from shardtrain.data.store.records import StoredQuestion
from shardtrain.data.store.splits import Records, Split


class Samples:
    """Its indices run through one part after another. With `isolated`, positions restart at each document."""

    def __init__(self, corpus: Corpus, splits: dict[str, Split], builder: ExampleBuilder) -> None:
        self.corpus, self.splits, self.builder = corpus, splits, builder
        self.shares = {part.name: part.share for part in corpus.parts if part.name in splits}
        self.seq_len, self._splits = corpus.settings.sample_length, list(splits.values())
        self.firsts = [0, *accumulate(map(len, self._splits))]
        """The index of each part's first sample."""
        self.has_records = any(isinstance(split, Records) for split in self._splits)
        self.isolated = any(map(self._is_isolated, self._splits))

    @classmethod
    def of(cls, corpus: Corpus, builder: ExampleBuilder) -> tuple["Samples", "Samples | None"]:
        """For training and for validation. A part of no weight only validates."""
        training = {part.name: part.train for part in corpus.parts if part.share}
        validation = {part.name: part.val for part in corpus.parts if part.val is not None}
        return cls(corpus, training, builder), cls(corpus, validation, builder) if validation else None

    def __len__(self) -> int:
        return self.firsts[-1]

    def only(self, name: str) -> "Samples":
        part = Samples(self.corpus, {name: self.splits[name]}, self.builder)
        part.isolated = self.isolated
        return part

    def unpacked(self) -> "Samples | None":
        """Each packed record as a sample of its own. None if the documents of a stream are isolated."""
        splits = {
            n: each.unpacked() if isinstance(each, Records) else each for n, each in self.splits.items()
        }
        samples = Samples(self.corpus, splits, self.builder)
        return None if samples.isolated else samples

    def length(self, index: int) -> int:
        """The most positions that a sample takes."""
        split, index = self._locate(index)
        return split.length(index)

    def shared_length(self, index: int, multiple: int) -> int:
        """How many of those its sequences can take from each other."""
        split, index = self._locate(index)
        rows = self._rows(split, split[index]) if self.builder.sequences > 1 else []
        return sum(count for *_, count in borrowings(rows, multiple))

    def questions(self, index: int) -> list[StoredQuestion]:
        """Those of a sample's records. The cache has them only for a run that generates."""
        split, index = self._locate(index)
        return split.questions(index) if isinstance(split, Records) else []

    def micro_batch(
        self, indices: Sequence[int], numbers: Sequence[int], shape: Shape
    ) -> tuple[Batch, TokenCoordinates]:
        """`indices` are the samples' places in the dataset, and `numbers` those in the run's stream."""
        examples, rows, owners, are_records = [], [], [], []
        # A micro-batch that only keeps the ranks in step takes its columns from the first sample.
        for index, number in zip(indices or [0], numbers or [-1], strict=True):
            split, index = self._locate(index)
            examples += (sample := split[index])
            rows += (own := self._rows(split, sample))
            owners += [number] * len(own)
            are_records += [isinstance(split, Records)] * len(own)
        if not indices:
            return self.arranged(examples * shape.size, rows * shape.size, [], [], shape)
        return self.arranged(examples, rows, owners, are_records, shape)

    def arranged(
        self,
        examples: Sequence[Example],
        rows: list[Row],
        owners: Sequence[int],
        are_records: list[bool],
        shape: Shape,
    ) -> tuple[Batch, TokenCoordinates]:
        """`owners` has the place in the stream of each row's sample. With none, the batch is all padding."""
        if not owners:
            rows = [{name: values[:0] for name, values in row.items()} for row in rows]
        batch = collated(self.builder, examples, rows, shape, self.seq_len)
        lengths = [len(row["input_ids"]) for row in rows[: len(owners)]] if shape.is_joined else None
        documents = batch["document_ids"]
        return batch, token_places(documents.shape, owners, lengths, documents, are_records)

    def _rows(self, split: Split, sample: list[Example]) -> list[Row]:
        isolated = self._is_isolated(split)
        if not isinstance(split, Records):
            # A model that keeps packed records apart by `document_ids` must leave this window whole.
            end = self.corpus.end_of_text if isolated or not self.isolated else None
            return [row_of(sample, isolated=isolated, end_of_text=end)]
        if split.is_packed:
            return [row_of([self.builder.split(example)[0] for example in sample], isolated=isolated)]
        return rows_of(self.builder, sample)

    def _is_isolated(self, split: Split) -> bool:
        """A record that has a sample to itself is one document, whatever tokens it holds."""
        isolate = self.corpus.settings.isolate
        return split.is_packed and isolate is not False if isinstance(split, Records) else bool(isolate)

    def _locate(self, index: int) -> tuple[Split, int]:
        number = bisect.bisect_right(self.firsts, index) - 1
        return self._splits[number], index - self.firsts[number]
