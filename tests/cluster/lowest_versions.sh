#!/usr/bin/env bash
# Runs the tests with each direct dependency at the lowest version that pyproject.toml allows.
# Needs uv on PATH. Arguments go to pytest, as in: lowest_versions.sh -n 2 tests/unit
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/source"
cd "$work/source"
uv run --quiet --resolution lowest-direct pytest "$@"
echo "the tests pass at the lowest declared versions"
