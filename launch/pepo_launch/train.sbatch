#!/bin/bash
# One training job, on one node or many. Its words are those of `pepo train`:
#
#     sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --time=24:00:00 train.sbatch recipe=qwen3_4b
#
# Submit it where `python3` has pepo-rl, or with PEPO_IMAGE set to an Apptainer image.
# Only Slurm's own commands are here, because an image lacks them. The rest is pepo_launch/slurm/job.py.
#
#SBATCH --job-name=pepo
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run=(python3 -P -m)
if [[ -n ${PEPO_IMAGE:-} ]]; then
    run=(apptainer exec --nv --env PYTHONNOUSERSITE=1 "$PEPO_IMAGE" "${run[@]}")
fi

others=$((${SLURM_JOB_NUM_NODES:?submit this script with sbatch} - 1))
if ((others)); then
    srun=(srun --exclude="$SLURMD_NODENAME" --ntasks-per-node=1 --cpu-bind=none --export=ALL --whole)
    # This node's address, as the others see it.
    PEPO_HEAD_IP=$("${srun[@]}" --nodes=1 --ntasks=1 printenv SLURM_LAUNCH_NODE_IPADDR) || exit
    export PEPO_HEAD_IP
    # They read Ray's address and token from this pipe, and leave when it closes.
    exec 3> >(exec "${srun[@]}" --nodes="$others" --ntasks="$others" --input=all --kill-on-bad-exit=1 \
        "${run[@]}" pepo_launch.slurm.nodes)
    nodes=$!
else
    exec 3>&1
fi
"${run[@]}" pepo_launch.slurm.job "$@" >&3 3>&- &
driver=$!
exec 3>&-

trap 'kill -USR1 $driver 2>/dev/null' USR1 USR2
trap 'kill -TERM $driver 2>/dev/null' TERM
while kill -0 "$driver" 2>/dev/null; do wait "$driver"; done # a signal ends a wait early
wait "$driver"
status=$?
if ((others)); then timeout 10 tail --pid="$nodes" -s 0.2 -f /dev/null; fi # they clear up after Ray

if ((status == 75)); then
    # `scontrol requeue` would bring a cancelled job back, and the bare id of an array's last task is the array's.
    while read -r id task state reason; do
        if [[ $id == "$SLURM_JOB_ID" && ($state == RUNNING || $reason == TimeLimit) ]]; then
            echo "Requeueing job $task" >&2
            scontrol requeue "$task"
        fi
    done < <(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %i %T %r')
fi
exit "$status"
