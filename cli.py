"""In a checkout, `python cli.py …` is the `patchbench` command."""

from patchbench.commands import main

if __name__ == "__main__":
    main()
