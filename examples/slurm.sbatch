#!/bin/bash
# A fit that outlasts its time limit. The arguments are those of `stagelm fit`:
#
#   sbatch examples/slurm.sbatch --config mine.yaml --trainer.strategy fsdp
#
# Start one task for each device. For GPUs, add as many to each node, as in --gpus-per-node=2.

#SBATCH --job-name=stagelm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=4:00:00

# Five minutes before the limit, the step is finished and saved, and the job is put back in the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" stagelm fit "$@"
