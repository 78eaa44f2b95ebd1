"""The program: `fipsdask`, or `python -m fipsdask`."""

from fipsdask.runtime.signals import stoppable


def main() -> None:
    with stoppable():
        from fipsdask import cli

        cli.main()


if __name__ == "__main__":
    main()
