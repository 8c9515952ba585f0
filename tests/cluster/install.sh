#!/usr/bin/env bash
# Installs the committed project from a wheel and from a git URL, and uses it outside the checkout.
# Needs uv on PATH. Arguments, such as --dry-run, go to the second study.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
uv build --quiet --out-dir dist source

use() {
    mkdir "$1" && cd "$1"
    uv venv --quiet env
    uv pip install --quiet --compile-bytecode --python env "$2"
    env/bin/cavcore init
    env/bin/cavcore init adult.yaml --study adult
    env/bin/cavcore layers adult.yaml | grep layer2
    env/bin/cavcore run --quiet "${@:3}"
    cd ..
}
use wheel "$work"/dist/*.whl
test -s wheel/results/adult/report.html
use git "git+file://$work/source" "$@"
echo "both installations work"
