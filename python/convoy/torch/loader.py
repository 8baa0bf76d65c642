"""Loads batches by their numbers, ahead of time."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from convoy._native import ffi, lib

_LOOK_BACK = 32  # Batches of a stream that are kept in case a lost replica returns them.


class _Indexed:
    def __init__(self, dataset: Any, batch_size: int, seed: int, shuffle: bool) -> None:
        self._dataset, self._sampler = dataset, (len(dataset), batch_size, seed, not shuffle)
        if not len(dataset):
            raise ValueError("the data set is empty")

    def batches_per_epoch(self) -> int:
        return int(lib.convoy_batches_per_epoch(ffi.new("convoy_sampler *", self._sampler)))

    def read(self, batch: int, share: Callable[[list[Any]], list[Any]]) -> list[Any]:
        numbers = ffi.new("uint64_t[]", self._sampler[1])
        count = lib.convoy_batch_samples(ffi.new("convoy_sampler *", self._sampler), batch, numbers)
        wanted = share(ffi.unpack(numbers, count))
        read_many = getattr(self._dataset, "__getitems__", None)
        return list(read_many(wanted)) if read_many else [self._dataset[number] for number in wanted]


class _Streamed:
    """Batch n is the n-th run of items. The stream starts again at its end, or to go far back."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self._dataset, self._batch_size = dataset, batch_size
        self._stream: Iterator[list[Any]] | None = None
        self._recent: deque[list[Any]] = deque(maxlen=_LOOK_BACK)
        self._next = 0

    def batches_per_epoch(self) -> int:
        raise TypeError("an iterable data set has no length")

    def _batches(self) -> Iterator[list[Any]]:
        while True:
            items, empty = iter(self._dataset), True
            while batch := list(itertools.islice(items, self._batch_size)):
                empty = False
                yield batch
            if empty:
                raise ValueError("the data set is empty, or can be iterated only once")

    def read(self, batch: int, share: Callable[[list[Any]], list[Any]]) -> list[Any]:
        if self._stream is None or batch < self._next - len(self._recent):
            self._stream, self._next = self._batches(), 0
            self._recent.clear()
        while self._next <= batch:
            self._recent.append(next(self._stream))
            self._next += 1
        return share(self._recent[batch - self._next])


class _Batches(Dataset[Any]):
    """What PyTorch's workers see: a data set whose items are whole batches."""

    def __init__(
        self, source: _Indexed | _Streamed, collate: Callable[[list[Any]], Any], rank: int, ranks: int
    ) -> None:
        self._source, self._collate, self._rank, self._ranks = source, collate, rank, ranks

    def _share(self, items: list[Any]) -> list[Any]:
        """A rank with nothing to do would leave the others waiting in their collectives."""
        return items[self._rank :: self._ranks] or items[:1]

    def __getitem__(self, batch: int) -> tuple[int, Any]:
        return batch, None if batch < 0 else self._collate(self._source.read(batch, self._share))


def _unchanged(item: object) -> object:
    return item


class Loader:
    """`loader[batch]` gives the collated samples of a batch number. Make one with `Job.loader`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool,
        seed: int,
        collate: Callable[[list[Any]], Any] | None,
        share: tuple[int, int],
        expected: Callable[[int], list[int]],
        options: dict[str, Any],
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1, but it is {batch_size!r}")
        streamed = isinstance(dataset, IterableDataset)
        whole = batch_size * share[1]
        self._source = _Streamed(dataset, whole) if streamed else _Indexed(dataset, whole, seed, shuffle)
        self._batches = _Batches(self._source, collate or default_collate, *share)
        # Each worker would read all of a stream, or else a part of it that depends on their number.
        workers = min(options.pop("num_workers"), 1) if streamed else options.pop("num_workers")
        self._expected, self._depth = expected, workers * (options.get("prefetch_factor") or 2)
        self._make: Callable[[], Iterator[Any]] = lambda: iter(
            DataLoader(
                self._batches,
                None,
                sampler=self._requests(),
                num_workers=workers,
                collate_fn=_unchanged,
                **options,
            )
        )
        self._arrivals: Iterator[tuple[int, Any]] | None = None
        self._wanted: list[int] = []
        self._requested: list[int] = []
        self._arrived: dict[int, Any] = {}

    @property
    def batches_per_epoch(self) -> int:
        return self._source.batches_per_epoch()

    def _requests(self) -> Iterator[int]:
        """PyTorch asks for a batch whenever one has arrived. With nothing to ask for, -1 keeps its place."""
        while True:
            batch = next((b for b in self._wanted if b not in self._requested and b not in self._arrived), -1)
            self._requested.append(batch)
            yield batch

    def __getitem__(self, batch: int) -> Any:
        if batch < 0:
            raise IndexError(f"there is no batch {batch}")
        if not self._depth:
            return self._batches[batch][1]
        self._wanted = [batch, *(later for later in self._expected(self._depth + 1) if later > batch)]
        self._arrived = {number: data for number, data in self._arrived.items() if number in self._wanted}
        if self._arrivals is None:
            self._arrivals = self._make()
        try:
            while batch not in self._arrived:
                number, data = next(self._arrivals)
                self._requested.remove(number)
                if number in self._wanted:
                    self._arrived[number] = data
        except BaseException:
            self.close()  # There is no telling which request failed.
            raise
        return self._arrived.pop(batch)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "a loader is indexed by the step's batches: `for batch in step.batches: data = loader[batch]`"
        )

    def close(self) -> None:
        """Ends the workers. They start again if another batch is asked for."""
        self._arrivals, self._requested = None, []
