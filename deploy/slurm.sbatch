#!/bin/bash
# Runs `quantsweep run` or `quantsweep nightly` on the nodes of a Slurm job. Activate its environment, then:
#
#   sbatch --nodes=2 --time=4:00:00 deploy/slurm.sbatch run sweep.yaml --results "$HOME/results"
#
# Five minutes before the time limit the run is ended and the job is requeued, to run the missing trials.
#SBATCH --job-name=quantsweep
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -u

if (($# < 2)); then
    echo "usage: sbatch slurm.sbatch run|nightly SPEC [OPTION...]" >&2
    exit 2
fi
port=${QUANTSWEEP_RAY_PORT:-6379}
most_requeues=${QUANTSWEEP_MAX_REQUEUES:-10}  # a trial that outlasts the time limit would go round for ever
address=$(hostname):$port
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# Slurm does not requeue a job that reaches its time limit, so this script asks it to. It does not after scancel.
driver='' ending=''
end_run() {
    ending=$1
    [[ -z $driver ]] || kill -TERM "$driver" 2>/dev/null
}
trap 'end_run time' USR1
trap 'end_run cancel' TERM

# Slurm ends Ray's processes with the job. If the head does not start, quantsweep reports that.
if ray start --head --port "$port" --include-dashboard=false --disable-usage-stats &&
    ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --kill-on-bad-exit=0 \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" ray start --address "$address" --block &
fi

# Bash runs a trap only between commands or in `wait`, so the driver runs in the background.
quantsweep "$@" --address "$address" --wait &
driver=$!
[[ -z $ending ]] || end_run "$ending"
while kill -0 "$driver" 2>/dev/null; do
    wait "$driver"
done
wait "$driver"
status=$?

# 143 is a driver that was ended before it could catch the signal.
if [[ $ending == time ]] && ((status == 130 || status == 143)); then
    if ((${SLURM_RESTART_COUNT:-0} < most_requeues)); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "the job was requeued $most_requeues times and is not done; give it a longer --time" >&2
    fi
fi
exit "$status"
