"""`python -m fipsdask`."""

from fipsdask.cli import main

if __name__ == "__main__":
    main()
