"""`python -m distopt` is the `distopt` command."""

from distopt.cli import main

if __name__ == "__main__":
    main(prog_name="distopt")
