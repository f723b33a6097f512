#!/usr/bin/env bash
# Usage: scripts/fuzz.sh TARGET [SECONDS]. Needs cargo-fuzz, and works on the stable toolchain.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${1:?name a target: $(ls fuzz/seeds | xargs)}
mkdir -p "fuzz/corpus/$target"
# Without debug assertions, redb opens a file as it does in production.
exec cargo fuzz run --sanitizer none --release --codegen-units 16 "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" \
    -- -max_total_time="${2:-600}" -timeout=30 -print_final_stats=1
