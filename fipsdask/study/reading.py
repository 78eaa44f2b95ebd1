"""How much of a study's files is still to be read into its store, and how long that takes."""

from dataclasses import dataclass
from pathlib import Path

from fipsdask.study.footprints.ingest import FootprintReader, files_to_read, first_of, held_and_new
from fipsdask.study.footprints.survey import Survey

# One thread's seconds, for a file of one receptor and of many; for a value as it is read, unpacked, and summed.
RECEPTOR_FILE, SERIES_FILE = 1.5e-3, 1e-2
VALUE, INFLATED_VALUE, INFLATED_BYTE, NONZERO = 3e-9, 8e-9, 1e-8, 3e-8
COPIED_BYTE = 4e-9
MOST_VALUES_IN_A_BYTE = 250  # that zlib reaches. A file with more holds no zeros, and they take no time


@dataclass(frozen=True)
class Reading:
    files: int | None = 0  # None for a matrix, which is copied in blocks
    nbytes: float = 0.0
    seconds: float = 0.0  # of one thread

    @classmethod
    def of_matrix(cls, nbytes: float) -> Reading:
        return cls(None, nbytes, COPIED_BYTE * nbytes)

    @classmethod
    def of_footprints(cls, survey: Survey, store: Path) -> Reading:
        """Every footprint is taken to be like the first of the middle file."""
        reader, jobs = FootprintReader.of(survey), files_to_read(survey)
        new = [jobs[number] for number in held_and_new([reader], jobs, store)[1] if not jobs[number].file.is_empty]
        if not new:
            return cls()
        middle, nbytes = new[len(new) // 2], sum(job.file.path.stat().st_size for job in new)
        sample = first_of(reader, middle).values
        count = sum(job.file.count for job in new)
        values = min(count * sample.shape[0] * sample.shape[1], MOST_VALUES_IN_A_BYTE * nbytes)
        seconds = sum(RECEPTOR_FILE if job.file.count == 1 else SERIES_FILE for job in new) + VALUE * values
        if nbytes < 3 * values:  # so they are compressed
            seconds += INFLATED_VALUE * values + INFLATED_BYTE * nbytes
        return cls(len(new), nbytes, seconds + NONZERO * count * sample.nnz * len(survey.recipe.sectors))
