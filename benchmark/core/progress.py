"""Progress bars and notices. They go to stderr, so that stdout holds results only."""

from collections.abc import Callable, Iterable, Iterator
from threading import Lock

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_showing = Lock()
_LOG_EVERY_SECONDS = 30


def notice(message: str) -> None:
    _console.print(message, soft_wrap=True)


def track[T](
    items: Iterable[T],
    label: str,
    total: int | None,
    done: int = 0,
    size: Callable[[T], int] = lambda _: 1,
) -> Iterator[T]:
    """Yield `items` under a bar with the time left. A log file gets the bar now and then.

    Work within an item shows no bar of its own.
    """
    if _showing.locked():
        yield from items
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=_console,
        refresh_per_second=2,
        speed_estimate_period=600,  # Seconds. With items slower than this, it shows no time left.
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total, completed=done)
    with _showing, bar:
        logged = bar.get_time()
        for item in items:
            yield item
            bar.advance(task, size(item))
            if not _console.is_terminal and bar.get_time() - logged > _LOG_EVERY_SECONDS:
                logged = bar.get_time()
                _console.print(bar.get_renderable())
