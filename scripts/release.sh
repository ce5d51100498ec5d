#!/usr/bin/env bash
# Builds the release archive for this machine, tries it outside the checkout, and prints its path.
# Usage: scripts/release.sh [FOLDER], by default dist.
set -euo pipefail
mkdir -p "${1:-dist}"
out=$(cd "${1:-dist}" && pwd)
cd "$(dirname "$0")/.."

cargo build --release --locked >&2
binary="${CARGO_TARGET_DIR:-target}/release/clicktally"
name="clicktally-$("$binary" --version | cut -d' ' -f2)-$(rustc -vV | sed -n 's/^host: //p')"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

mkdir -p "$stage/$name/completions"
cp -R "$binary" README.md CHANGELOG.md CITATION.cff CONTRIBUTING.md Dockerfile LICENSE docs examples deploy "$stage/$name"
git ls-files dataflow/examples experiments/adapters experiments/dbsp experiments/flink experiments/corpus.txt | tar -cf - -T - | tar -C "$stage/$name" -xf -
for shell in bash:clicktally.bash zsh:_clicktally fish:clicktally.fish; do
    "$binary" completions "${shell%:*}" > "$stage/$name/completions/${shell#*:}"
done
cp serve/dashboard/vendor/*.LICENSE "$stage/$name"
cargo tree --locked --edges normal --prefix none --format '{p} {l}' | grep -v '^clicktally\|(\*)' | sort -u \
    > "$stage/$name/DEPENDENCIES"
tar -C "$stage" -czf "$out/$name.tar.gz" "$name"

mkdir "$stage/trial"
tar -C "$stage/trial" -xzf "$out/$name.tar.gz"
(cd "$stage/trial/$name" && test "$(./clicktally aggregate examples/clicks.csv --by none --step all)" = $'clicks\n6')
(cd "$stage/trial/$name" && ./clicktally scorecard --engine tuned --size small --runs 1 | grep -q '^| clicktally, tuned\( | exact\)\{11\} |$')
(cd "$out" && shasum -a 256 "$name.tar.gz" > "$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
