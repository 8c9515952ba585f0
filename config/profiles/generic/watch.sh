#!/usr/bin/env bash
# Runs beside Snakemake, and marks a job as failed once its sign of life has stopped changing for
# CAVCORE_SILENT_SECONDS. Snakemake then submits it again, with more memory and time.
echo # Snakemake waits for a first line
shopt -s nullglob
declare -A pulse since
while kill -0 $PPID 2>/dev/null; do
    for file in .snakemake/tmp.*/*.jobfailed.alive; do
        now=$(cat "$file" 2>/dev/null) || continue
        if [[ $now != "${pulse[$file]-none}" ]]; then
            pulse[$file]=$now since[$file]=$SECONDS
        elif ((SECONDS - ${since[$file]} > ${CAVCORE_SILENT_SECONDS:-90})); then
            mv "$file" "${file%.alive}"
        fi
    done
    sleep 2
done
