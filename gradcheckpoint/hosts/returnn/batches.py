"""The batches that a RETURNN config allows, and the sizes that they give to a network's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from returnn.config import Config
from returnn.datasets.basic import Dataset
from returnn.tensor import Tensor
from returnn.util.basic import NumbersDict

from gradcheckpoint.read.shapes import Filled

_UNLIMITED = 2**31  # configs write sys.maxsize or a float's infinity for "no limit"


@dataclass(frozen=True)
class Batch:
    sequences: int
    lengths: Mapping[str, int]  # for each key of extern_data that is a sequence

    def __str__(self) -> str:
        lengths = ", ".join(f"{length} in {key!r}" for key, length in self.lengths.items())
        return f"a batch of {self.sequences}" + (f" with lengths of {lengths}" if lengths else "")


@dataclass(frozen=True)
class Inputs:
    """What RETURNN feeds to a step, and the config whose limits apply."""

    config: Config
    data: Mapping[str, Tensor]
    count: Any = None  # the number of sequences, if RETURNN feeds that too
    joins_sequences: bool = False  # a network that treats each frame alone gets all frames as one sequence

    @property
    def sequence_keys(self) -> list[str]:
        """The first is the one that sets the size of a batch: as a rule, the network's input."""
        first = self.config.value("default_input", "data")
        keys = [key for key, data in self.data.items() if any(map(_is_length, data.dims))]
        return sorted(keys, key=lambda key: (self.total(key) is None, key != first, self.data[key].sparse))

    @property
    def most_sequences(self) -> int | None:
        return 1 if self.joins_sequences else _limit(self.config.opt_typed_value("max_seqs"), "")

    def total(self, key: str) -> int | None:
        """The most frames in a batch, padding included."""
        return _limit(self.config.opt_typed_value("batch_size") or self.config.typed_value("packed_batch_size"), key)

    def longest(self, key: str) -> int | None:
        """The most frames in one sequence. Keys that share a dim tag have one length."""
        dims = [dim for dim in self.data[key].dims if _is_length(dim)]
        sharing = [other for other in self.data if self.shares_length(key, other)]
        limits = [*(dim.capacity for dim in dims), *map(self._max_seq_length, sharing), *map(self._chunk, sharing)]
        return None if self.joins_sequences else min(filter(None, limits), default=None)

    def shares_length(self, key: str, other: str) -> bool:
        return any(_is_length(dim) and dim in self.data[other].dims for dim in self.data[key].dims)

    def batch(self, sequences: int, length: int | None = None) -> Batch | None:
        """Return a batch of so many sequences, by default the longest allowed. It is None if nothing limits them."""
        if not self.sequence_keys:
            return Batch(sequences, {})
        lead, *others = self.sequence_keys
        length = length or self._room(lead, sequences)
        if length is None:
            return None
        # A target is taken to be no longer than its input, unless both are at their own limits.
        caps = {key: None if self.longest(key) and length == self.longest(lead) else length for key in others}
        lengths = {key: min(filter(None, [self._room(key, sequences), caps[key]])) for key in others}
        shared = {key: length for key in others if not self.longest(key) or self.shares_length(key, lead)}
        return Batch(sequences, {lead: length, **lengths, **shared})

    def largest_batches(self) -> list[Batch]:
        """Return the batches among which the worst is: the longest sequences, the most frames, the most sequences."""
        if not self.sequence_keys:
            return [Batch(self.most_sequences, {})] if self.most_sequences else []
        lead = self.sequence_keys[0]
        total, longest = self.total(lead), self.longest(lead)
        fewest = max(total // longest, 1) if total and longest else 1
        counts = [fewest, fewest + 1, self.most_sequences or fewest] if total else [self.most_sequences or 1]
        counts = [min(count, self.most_sequences or count, total or count) for count in counts]
        batches = [batch for batch in map(self.batch, dict.fromkeys(counts)) if batch]
        # Where the longest sequences fill the batch, one more of them adds no frames.
        is_full = total is not None and (longest is None or total % longest == 0)
        return [b for b in batches if not is_full or b.sequences in (counts[0], counts[-1])]

    def shapes(self, batch: Batch) -> dict[tf.Tensor, tuple[int, ...]]:
        """Return the shape of each fed tensor. Those of the sequence lengths tell their values too."""
        found: dict[tf.Tensor, tuple[int, ...]] = {}
        for key, data in self.data.items():
            sizes = [batch.sequences if dim.is_batch_dim() else batch.lengths.get(key, 1) for dim in data.dims]
            known = data.raw_tensor.shape.as_list()
            found[data.raw_tensor] = shape = tuple(size if dim is None else dim for dim, size in zip(known, sizes))
            for tensor in lengths_of(data):
                rows = shape[data.batch_dim_axis : data.batch_dim_axis + 1] if tensor.shape.rank else ()
                found.setdefault(tensor, Filled(rows, batch.lengths[key]))
        if tf.is_tensor(self.count):
            found[self.count] = Filled((), batch.sequences)
        return found

    def _room(self, key: str, sequences: int) -> int | None:
        total, longest = self.total(key), self.longest(key)
        if total is None or (longest and sequences == 1):  # A sequence that exceeds batch_size is a batch of its own.
            return longest
        return max(min(total // sequences, longest or total), 1)

    def _max_seq_length(self, key: str) -> int | None:
        value = self.config.opt_typed_value("max_seq_length")
        if isinstance(value, int) and value < 0:
            value = {"classes": -value}
        limit = _limit(value, key)
        growth = self.config.float("inc_seq_length", 0) * self.config.int("num_epochs", 1)
        return limit and limit + int(growth)

    def _chunk(self, key: str) -> int | None:
        options = self.config.typed_value("train")
        options = dict(options) if isinstance(options, dict) else {}
        Dataset.kwargs_update_from_config(self.config, options)
        # A dataset with no data reads these two options as the config's own dataset does.
        dataset = Dataset(chunking=options.get("chunking"), context_window=options.get("context_window"))
        size = _limit(dataset.chunk_size, key)
        return size and size + dataset.ctx_left.get(key, 0) + dataset.ctx_right.get(key, 0)


def lengths_of(data: Tensor) -> list[tf.Tensor]:
    """Return the tensors that hold the lengths of an input's sequences."""
    sizes = (dim.dyn_size_ext for dim in data.dims if _is_length(dim))
    return [size.raw_tensor for size in sizes if size is not None and size.raw_tensor is not None]


def _is_length(dim: Any) -> bool:
    return dim.dimension is None and not dim.is_batch_dim()


def _limit(value: Any, key: str) -> int | None:
    """Read a limit that is one number for all keys, or a dict by key."""
    number = float(NumbersDict(value).get(key) or 0)
    return int(number) if 1 <= number < _UNLIMITED else None
