"""The program: `fipsdask`, or `python -m fipsdask`."""

from fipsdask.runtime.signals import stoppable
lazy from fipsdask import cli  # so that Ctrl-C is handled while it loads


def main() -> None:
    with stoppable():
        cli.main()


if __name__ == "__main__":
    main()
