#!/usr/bin/env bash
# properties = {properties}

# Snakemake waits for a marker file, which a killed job never writes. So a job writes the marker of
# failure when it is told to end, and shows watch.sh that it is alive until then.
failed=$(grep -o "touch '[^']*[.]jobfailed'" "$0" | cut -d "'" -f 2)
if [ -n "$failed" ]; then
    trap 'touch "$failed"; exit 1' TERM XCPU
    trap 'kill $pulse 2>/dev/null; rm -f "$failed.alive"' EXIT
    while kill -0 $$ 2>/dev/null; do
        date +%s%N >"$failed.alive"
        sleep 2
    done >/dev/null 2>&1 &
    pulse=$!
fi

({exec_job}) &
wait $!
