"""Copies blocks between a paged cache and dense rows, in two kernels for each allocation."""

import numpy as np
import torch

from kvpool_client._paged import Ints, Paged


class Gatherer:
    """It sees every allocation as a table of equal cells, of which a block owns some."""

    def __init__(self, paged: Paged) -> None:
        storages = [view.owner.untyped_storage() for view in paged.views]
        runs = np.concatenate(paged.runs)
        bases = np.repeat([s.data_ptr() for s in storages], [len(r) for r in paged.runs])
        runs[:, 0] -= bases
        cell_bytes = int(np.gcd.reduce(runs, axis=None))
        self.row_bytes = int(runs[:, 2].sum())
        self._dtype = torch.uint8 if cell_bytes % 8 else torch.int64
        self._width = cell_bytes // self._dtype.itemsize

        firsts, strides, counts = (runs // cell_bytes).T
        run_of_cell = np.repeat(np.arange(len(runs)), counts)
        places = np.arange(len(run_of_cell))
        cells = firsts[run_of_cell] + places - (counts.cumsum() - counts)[run_of_cell]
        columns = np.stack([places, cells, strides[run_of_cell]])
        self._tables = []
        for base, storage in {s.data_ptr(): s for s in storages}.items():
            shape = (storage.nbytes() // cell_bytes, self._width)
            table = torch.empty(0, dtype=self._dtype, device=paged.device).set_(storage, 0, shape)
            own = torch.from_numpy(columns[:, bases[run_of_cell] == base]).to(paged.device)
            self._tables.append((table, *own))

    def gather(self, block_ids: Ints, rows: torch.Tensor) -> None:
        ids, dense = self._prepare(block_ids, rows)
        for table, places, cells, strides in self._tables:
            dense[:, places] = table[torch.addcmul(cells, ids, strides)]

    def scatter(self, block_ids: Ints, rows: torch.Tensor) -> None:
        ids, dense = self._prepare(block_ids, rows)
        for table, places, cells, strides in self._tables:
            table[torch.addcmul(cells, ids, strides)] = dense[:, places]

    def _prepare(self, block_ids: Ints, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        dense = rows[:, : self.row_bytes].view(self._dtype).unflatten(1, (-1, self._width))
        return torch.from_numpy(block_ids).to(rows.device)[:, None], dense
