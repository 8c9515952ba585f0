#!/usr/bin/env bash
# Runs the default study with each rule's conda environment, from a host that has only Snakemake.
# Needs conda on PATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv host
host/bin/pip install --quiet 'snakemake>=9.27,<10'
host/bin/snakemake --snakefile "$root/Snakefile" --sdm conda --cores 2
test -s results/adult/report.html
echo "the default study ran in conda environments"
