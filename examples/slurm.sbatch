#!/bin/bash
# A job that saves before its time limit, and goes back into the queue until it has finished:
#
#     sbatch examples/slurm.sbatch train.py --deepspeed_config config.json
#
# The config needs "checkpoint": {"auto_dir": ...}, on a file system that all the nodes share.

#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@360
#SBATCH --requeue
#SBATCH --open-mode=append

hostfile="hosts-$SLURM_JOB_ID"
scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/$/ slots=$SLURM_GPUS_ON_NODE/" >"$hostfile"

# One launcher on each node. They end together, so srun must not cut one short for another's exit.
srun --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec anyzero launch --no_ssh --node_rank "$SLURM_NODEID" "$@"' launcher \
    --hostfile "$hostfile" --master_port "${MASTER_PORT:-29500}" \
    --max_restarts 3 --hang_timeout 600 "$@"
status=$?
rm -f "$hostfile"

# 75: the workers have saved. 138: SIGUSR1 came while they were starting, with nothing to save.
# scancel ends this shell too, so a job that is cancelled never gets here.
if ((status == 75 || status == 138)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
