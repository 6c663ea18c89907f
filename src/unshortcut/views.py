"""What `audit`, `discover` and `bench` return: a dictionary that a notebook can also show."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from unshortcut.errors import unknown

MAX_SHOWN_ROWS = 30


class View(dict[str, Any]):
    """The content of a verb's JSON file. `table(name)` gives one of its tables as a DataFrame.

    The summary, the tables and the page are no keys, so JSON and `==` see the content alone. A pickle keeps them.
    """

    def __init__(
        self,
        content: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        summary: str = "",
        tables: Mapping[str, pd.DataFrame | Sequence[Mapping[str, Any]]] | None = None,
        page: str | None = None,
    ) -> None:
        """`page` is a whole HTML document with its pictures inside it. Without one, a notebook shows the tables."""
        super().__init__(content)
        self.summary, self.page = summary, page
        self._tables = dict(tables or {})

    def table(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            raise unknown("table", name, self._tables)
        return pd.DataFrame(self._tables[name], copy=True)

    def __repr__(self) -> str:
        tables = f" Tables: {', '.join(self._tables)}." if self._tables else ""
        return f"<{self.summary} A dict of {len(self)} keys.{tables}>"

    def _repr_html_(self) -> str:
        if self.page:
            # In a frame of its own, the page's styles and the notebook's leave each other alone.
            style = "width: 100%; height: 44em; border: 0; resize: vertical; background: white"
            body = (
                f'<iframe sandbox="allow-scripts" title="Report" style="{style}" srcdoc="{escape(self.page)}"></iframe>'
            )
        else:
            shown = ((name, table) for name in self._tables if len(table := self.table(name)))
            body = "".join(
                f"<h4>{escape(name)}</h4>{table.to_html(index=False, na_rep='', max_rows=MAX_SHOWN_ROWS)}"
                for name, table in shown
            )
        # A file name need not be valid UTF-8, and a notebook must be.
        return f"<p>{escape(self.summary)}</p>{body}".encode(errors="backslashreplace").decode()
