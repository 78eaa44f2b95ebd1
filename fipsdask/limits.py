"""The largest sizes that are accepted. Each lies above real use, so that passing it means a slip, such as of a unit."""

from fipsdask.errors import InputError

DRAWS = 10_000_000
RUNS = 1_000_000  # of a calibration
BOOTSTRAPPED_ROWS = 100_000_000
ITERATIONS = 100_000_000
EFFECTIVE_SIZE = 1_000_000
GAMMAS = 1_000
SCENARIOS = 1_000
QUANTILES = 10_000  # and levels of intervals

STEPS = 300_000  # of the state, and periods of a table: 34 years of hours
BINS = 20_000_000  # into which a frequency divides the span of some labels, most of them empty: 38 years of minutes
CELLS = 100_000_000  # of a grid
REGIONS = 100_000  # of an automatic basis
ELEMENTS = 1_000_000_000  # of a state that is built from files, and weights of one of its tables
YEARS = 1_000  # in a length of time
AVERAGED_YEARS = 10  # in the period of a footprint or an observation
FIRST_YEAR, LAST_YEAR = 1700, 2200

WORKERS = 100_000
THREADS = 4_096  # of a worker
MEMORY = 100e12  # bytes of a worker


def check(count: float, most: int, what: str, remedy: str = "") -> None:
    """Refuse a `count` above `most`. `what` starts the sentence, such as "The count of draws"."""
    if count > most:
        raise InputError(f"{what} is {int(count):,}, but the limit is {most:,}. {remedy}".strip())
