#!/bin/bash
# Run an inversion as a Slurm job, from a shell that has fipsdask on its PATH: sbatch run.sbatch run.toml
#SBATCH --job-name=fipsdask
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# A job that is requeued or submitted again goes on where this one stopped.
# With exec, fipsdask gets Slurm's SIGTERM and stops its workers, and its exit code is the job's.
exec fipsdask run --wait -- "${1:?Give a run file: sbatch run.sbatch run.toml}"
