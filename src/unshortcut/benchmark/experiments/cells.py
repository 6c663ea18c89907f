"""A cell is one model: a dataset, a seed and a row of a table."""

from dataclasses import dataclass

from unshortcut.benchmark.suite import ORIGINAL, Suite, Table


@dataclass(frozen=True)
class Cell:
    dataset: str
    seed: int
    row: str

    def __str__(self) -> str:
        return f"{self.dataset}, seed {self.seed}, {self.row}"

    @property
    def original(self) -> "Cell":
        return Cell(self.dataset, self.seed, ORIGINAL)


def cells_of(suite: Suite, table: Table, dataset: str, row: str, first_seed: int) -> list[Cell]:
    return [Cell(dataset, first_seed + turn, row) for turn in range(suite.seed_count(table, dataset))]


def plan(suite: Suite, datasets: list[str], first_seed: int) -> list[Cell]:
    """Every cell that a table shows, once. A seed comes before the next, so a short run fills whole tables."""
    shown = [
        cell
        for table in suite.tables
        for dataset in datasets
        for row in table.rows.get(dataset, [])
        for cell in cells_of(suite, table, dataset, row, first_seed)
    ]
    cells = dict.fromkeys(each for cell in shown for each in (cell.original, cell))
    return sorted(cells, key=lambda cell: (cell.seed, datasets.index(cell.dataset)))
