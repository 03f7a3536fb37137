"""The `distlab` command."""


def main() -> None:
    from distlab.cli.app import main

    main()
