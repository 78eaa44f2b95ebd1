# One image for the scheduler, the workers and the run, so that all have the same versions.
# Build it from the top of the repository: docker build -f cluster/Dockerfile -t fipsdask .
FROM python:3.15-slim

COPY pyproject.toml README.md /src/
COPY fipsdask /src/fipsdask
RUN pip install --no-cache-dir '/src[s3]' && rm -r /src && useradd --create-home --uid 1000 fipsdask

USER 1000
WORKDIR /home/fipsdask
CMD ["fipsdask", "--help"]
