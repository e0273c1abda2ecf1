#!/usr/bin/env bash
# Runs a command under SLURM, and requeues it at each time limit until it has finished:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=4:00:00 \
#     experiments/slurm.sh train --config=omnet --data=FOLDER --workdir=RUN
#SBATCH --job-name=brats-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300

# srun need not inherit the cores. Nor must it kill the other tasks when one reports a stop.
srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} \
  brats-jax "$@"
status=$?

# 75 is "stopped and saved". 143 is the same signal before training began, with nothing to save.
if [[ $status == 75 || $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
