#!/usr/bin/env bash
# Installs the last commit as users would, each way into an empty environment, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
sed -n '/^```python$/,/^```$/{/^```/!p}' source/README.md > example.py

install_and_use() {
  local environment=$1 package=$2
  python3 -m venv "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check "$package"
  "$environment/bin/regard" bench qwen3vl-small
  "$environment/bin/python" example.py
}

python3 -m venv tools
tools/bin/pip install --quiet --disable-pip-version-check build
started=$SECONDS
tools/bin/python -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo dist/*.whl)
bytes=$(stat --format=%s "$wheel")
echo "The wheel, built from the sdist in $((SECONDS - started)) s, has $bytes bytes."
if ((bytes > 40000000)); then
  echo "That is over the 40 MB allowed." >&2
  exit 1
fi
install_and_use from_wheel "$wheel"

# The wheel has shown that the GPU backends build.
REGARD_CUDA=OFF install_and_use from_git "git+file://$scratch/source"
