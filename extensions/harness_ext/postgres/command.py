"""`harness worker` and `harness repartition`."""

import gc
import logging
import signal
from typing import Any

import anyio
import click

from harness.cli import load_extensions, load_object, runner_options, seconds
from harness_ext.postgres.address import parse
from harness_ext.postgres.backend import repartition
from harness_ext.postgres.worker import Worker


@click.command()
@click.argument("url")
@click.argument("modules", metavar="MODULE...", nargs=-1, required=True)
@click.option("--journals", default=100, help="How many journals to run at once (100).")
@click.option(
    "--linger",
    metavar="TIME",
    default="1s",
    callback=seconds,
    help="How long to keep a journal that only waits (1s).",
)
@click.option("--deps-for", metavar="MODULE:NAME", help="Gives `deps` from a journal's name.")
@runner_options
def worker(url: str, modules: tuple[str, ...], asyncio: bool, **options: Any) -> None:
    """Run the journals of a PostgreSQL database that have work, beside any other workers.

    SIGTERM, SIGHUP or Ctrl-C lets running bodies finish and hands the journals over. A SIGTERM or
    Ctrl-C after that doesn't wait for the bodies.
    """
    parse(url)  # First, in case the arguments are the wrong way round and a MODULE is the URL.
    options |= {name: load_object(options[name]) for name in ("deps", "deps_for") if options[name]}
    runner = Worker(url, *load_extensions(modules, installed=True), **options)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("harness.worker").setLevel(logging.INFO)
    gc.freeze()  # What the imports made lasts for ever, and needn't be looked at again and again.
    gc.set_threshold(10_000)  # By default, most objects would be looked at as they await a commit.
    anyio.run(_run_until_signalled, runner, backend="asyncio" if asyncio else "trio")


async def _run_until_signalled(runner: Worker) -> None:
    async def obey() -> None:
        await anext(signals)
        runner.drain()
        while await anext(signals) == signal.SIGHUP:  # One closed window sends two.
            pass
        group.cancel_scope.cancel()

    stops = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under `nohup`.
        stops.append(signal.SIGHUP)
    with anyio.open_signal_receiver(*stops) as signals:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(obey)
                await runner.run()
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@click.command("repartition")
@click.argument("url")
@click.argument("count", type=int)
@click.option(
    "--wait", metavar="TIME", default="2m", callback=seconds, help="For workers to let go (2m)."
)
def raise_count(url: str, count: int, wait: float) -> None:
    """Raise a journal's count of partitions to a multiple of it, with or without workers up."""
    repartition(url, count, timeout=wait)
    click.echo(f"it has {count} partitions: write `partitions={count}` in its URLs")
