"""The progress bar, on standard error."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class ProgressBar:
    def __init__(self, num_turns: int) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}: {task.fields[num_replies]} answered", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            refresh_per_second=1,  # drawing takes time from a server on the same cores
        )
        self._task = self._progress.add_task("", total=num_turns, num_replies=0)
        self._num_replies = 0

    def shown(self) -> contextlib.AbstractContextManager[object]:
        return self._progress

    @contextlib.contextmanager
    def turn(self, description: str) -> Iterator[None]:
        self._num_replies = 0
        self._progress.update(self._task, description=description, num_replies=0, refresh=True)
        yield
        self._progress.advance(self._task)

    def count_reply(self) -> None:
        self._num_replies += 1
        self._progress.update(self._task, num_replies=self._num_replies)
