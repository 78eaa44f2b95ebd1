"""Speed and memory against the alternatives. Run `python -m benchmarks --help`."""
