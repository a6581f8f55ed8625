#!/usr/bin/env bash
# Trains, or sweeps, on Slurm: sbatch --ntasks 9 --cpus-per-task 4 --time 4:00:00 launch/slurm.sh CONFIG [key=value ...]
# Task 0 is the chief, and each of the others runs a worker process on each of its CPUs. Shortly before the time limit
# the job saves and goes back into the queue, and then resumes.
#
# TFDIST_PYTHON  a Python that has tfdist, at the same path on every node (default: python3)
#
#SBATCH --job-name tfdist
#SBATCH --ntasks 3
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@120
set -euo pipefail

# Others share the network, so every call needs a token. srun hands it to the tasks.
export TFDIST_TOKEN=${TFDIST_TOKEN:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}

# Slurm then sends each task SIGTERM, on which the chief saves.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" "${TFDIST_PYTHON:-python3}" -m tfdist task "$@" &
step=$!
# A trap runs only while the shell is in `wait`, and ends that.
while true; do
  wait "$step" && exit 0
  code=$?
  kill -0 "$step" 2>/dev/null || exit "$code"
done
