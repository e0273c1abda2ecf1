"""Shows a result as a table: as HTML in a notebook, and elsewhere as text."""

import abc

from brats_jax.reporting.tables import Table


class TableDisplay(abc.ABC):
    """A mixin. A dataclass that has it needs `repr=False`."""

    @property
    @abc.abstractmethod
    def table(self) -> Table:
        """What is shown."""

    def __repr__(self) -> str:
        return self.table.format_text()

    def _repr_html_(self) -> str:
        return self.table._repr_html_()
