#!/usr/bin/env bash
# Installs the last commit as users would, each way into an empty environment, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
sed -n '/^```python$/,/^```$/{/^```/!p}' source/README.md | grep -v '^model = ' > example.py

install_and_use() {
  local environment=$1 package=$2
  "$python" -m venv "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check "$package"
  "$environment/bin/regard" bench qwen3vl-small
  "$environment/bin/python" example.py
}

started=$SECONDS
make -C source wheel PYTHON="$python" > build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo source/dist/*manylinux*.whl)
bytes=$(stat --format=%s "$wheel")
echo "${wheel##*/}, built from the sdist in $((SECONDS - started)) s, has $bytes bytes."
if grep 'spilled to local memory' build.log; then
  exit 1
fi
if ((bytes > 40000000)); then
  echo "That is over the 40 MB allowed." >&2
  exit 1
fi
install_and_use from_wheel "$wheel"

tools=source/.venv/bin
"$tools/cmake" -S source/examples/cpp -B example -DCMAKE_PREFIX_PATH="$(from_wheel/bin/regard --cmake-prefix)"
"$tools/cmake" --build example
"$tools/ctest" --test-dir example --output-on-failure

# The wheel has shown that the GPU backends build.
REGARD_CUDA=OFF install_and_use from_git "git+file://$scratch/source"
