"""Kill a backup with SIGKILL, look inside its journal, and run it again.

Usage: python demo.py [FOLDER]. The folder is only read. The program is in demo_backup.py.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

from demo_backup import files_in
from rich.console import Console

HERE = Path(__file__).resolve().parent
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold cyan")


def run_backup(folder: Path, vault: Path, *hang_on: str) -> list[str]:
    """Show what the backup prints, and kill it once both of its halves hang."""
    command = [sys.executable, "-u", HERE / "demo_backup.py", folder, vault, *hang_on]
    lines: list[str] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            lines.append(line.rstrip())
            console.print(f"   {lines[-1]}")
            if sum(each.endswith("hangs...") for each in lines) == 2:
                process.kill()
                console.print(f"   kill -9 {process.pid}", style="bold red")
                return lines
    if process.returncode:
        sys.exit("The backup failed.")
    return lines


def inspect(journal: Path) -> None:
    console.print(f"$ harness inspect {journal} backup", style="bold")
    subprocess.run([sys.executable, "-m", "harness", "inspect", journal, "backup"], check=True)


def sum_up(files: list[Path], vault: Path, first: list[str], second: list[str]) -> None:
    """Say what became of each call, going by which bodies really ran."""

    def compressed(lines: list[str]) -> set[str]:
        return {line[10:].removesuffix(" hangs...") for line in lines if line[:8] == "compress"}

    def decided(action: str) -> set[str]:
        start = f"recovery  {action} "
        return {line[len(start) :].split(": ")[0] for line in second if line.startswith(start)}

    before, after = compressed(first), compressed(second)
    for fate, calls, meaning in [
        ("reattached", before - after, "had been compressed, so the stored results were used"),
        ("rerun", before & after, "was cut off, and compressing is safe to repeat"),
        ("interrupted", decided("interrupt"), "was cut off, and is unsafe to repeat"),
        ("abandoned", decided("abandon"), "is safe, but its caller was interrupted"),
    ]:
        console.print(f"   {fate:12}", style="bold", end="")
        console.print(f"{', '.join(sorted(calls))}\n{'':15}{meaning}")

    for file in files:
        if gzip.decompress((vault / f"{file.name}.gz").read_bytes()) != file.read_bytes():
            sys.exit(f"The copy of {file.name!r} differs from the original.")
    console.print(f"\nAll {len(files)} copies match their originals.", style="bold green")
    console.print(f"They are in {vault}, with the ledger and the journal.")


def main(folder: Path) -> None:
    files = files_in(folder) if folder.is_dir() else []
    if len(files) < 2:
        sys.exit(f"{folder} is not a folder with two files or more: name one that is")
    vault = Path(tempfile.mkdtemp(prefix="harness-demo-"))

    heading(f"1. Back up the {len(files)} files in {folder}, and get killed half-way")
    first = run_backup(folder, vault, files[len(files) // 2].name)
    heading("2. See what it left behind")
    inspect(vault / "journal.db")
    heading("3. Run the same program again")
    second = run_backup(folder, vault)
    heading("4. What became of the calls")
    sum_up(files, vault, first, second)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else HERE.parent / "harness" / "rules")
