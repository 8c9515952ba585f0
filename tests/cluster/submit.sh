#!/usr/bin/env bash
# A scheduler that needs no cluster: submit.sh THREADS MEMORY_MB MINUTES JOB_SCRIPT
# With SIGNAL set, it sends that to the first job that extracts, as for running out of memory.
set -eu
(($1 > 0 && $2 > 0 && $3 > 0))
setsid bash "$4" >>cluster.log 2>&1 &
job=$!
if [[ $4 == *extract* ]]; then
    echo "$2" >>extract_memory.log
    if [[ -n ${SIGNAL:-} && $(wc -l <extract_memory.log) == 1 ]]; then
        sleep 0.3
        kill "-$SIGNAL" -- "-$job"
    fi
fi
echo "$job"
