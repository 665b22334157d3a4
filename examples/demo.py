"""Kill a shop with SIGKILL while it charges cards, look inside its journal, and run it again.

Usage: python demo.py. The shop and its bank are in demo_shop.py.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from demo_shop import ORDERS, World
from rich.console import Console

SHOP = Path(__file__).resolve().with_name("demo_shop.py")
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold cyan")


def run_shop(*flags: str) -> None:
    """Show what the shop prints, and kill it once each order has ended or hangs."""
    hanging = ended = 0
    command = [sys.executable, "-u", SHOP, ".", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            console.print(f"   {line.rstrip()}")
            hanging += line.endswith("...\n")
            ended += line.startswith("order")
            if hanging and hanging + ended == len(ORDERS):
                process.kill()
                console.print(f"   kill -9 {process.pid}", style="bold red")
                return
    if process.returncode:
        sys.exit("The shop failed.")


def harness(*arguments: str) -> None:
    console.print(f"$ harness {' '.join(arguments)}", style="bold")
    subprocess.run([sys.executable, "-m", "harness", *arguments], check=True)


def audit() -> None:
    charges = World(Path("ledger.txt"), bad_day=False).charges()
    for id, customer, cents, _ in charges:
        console.print(f"   {id}  {customer:4} {cents:>5} cents")
    if sorted((name, int(cents)) for _, name, cents, _ in charges) != sorted(ORDERS.items()):
        sys.exit("The ledger doesn't match the orders.")
    console.print(f"\nAll {len(ORDERS)} orders were charged exactly once.", style="bold green")
    console.print(f"The ledger and the journal are in {Path.cwd()}.")


def main() -> None:
    os.chdir(tempfile.mkdtemp(prefix="harness-demo-"))
    heading("1. Take four orders on a bad day, and get killed while two charges hang")
    run_shop("--bad-day")
    heading("2. See what it left behind. Bo has paid and Cy hasn't, but the shop can't know")
    harness("inspect", "shop.db")
    heading("3. Mend the printer, ask for a retry, and run the same program again")
    harness("retry", "shop.db", "di")
    run_shop()
    heading("4. Check the bank's ledger")
    audit()


if __name__ == "__main__":
    main()
