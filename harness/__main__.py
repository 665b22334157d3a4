"""`python -m harness`, which is the `harness` command."""

from harness.cli import main

if __name__ == "__main__":
    main(prog_name="harness")
