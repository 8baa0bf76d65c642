#!/usr/bin/env bash
# A replica on each node, which goes on if other nodes fail. Usage: sbatch --nodes 4 slurm.sh PROGRAM [ARGUMENTS]
# The token is made in your home folder, which the nodes must share. Set RANKS for several processes a node.
#SBATCH --no-kill
#SBATCH --requeue
set -euo pipefail

export CONVOY_JOB=slurm-$SLURM_JOB_ID CONVOY_START_REPLICAS=$SLURM_JOB_NUM_NODES
if [[ -z ${CONVOY_LIGHTHOUSE:-} ]]; then
    export CONVOY_LIGHTHOUSE=$SLURMD_NODENAME:${PORT:-29510}
    convoy lighthouse --bind "0.0.0.0:${PORT:-29510}" &
    trap 'kill $!' EXIT
fi
srun --no-kill --kill-on-bad-exit=0 --wait=0 --ntasks-per-node=1 \
    convoy run --replicas 1 --ranks "${RANKS:-1}" -- "$@"
