#!/usr/bin/env bash
# Runs the full-disk tests on a real ext4 file system of 256 MiB. Needs root, for the loop device.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'umount "$scratch/disk" 2>/dev/null || true; rm -rf "$scratch"' EXIT
mkdir "$scratch/disk"
truncate -s 256M "$scratch/image"
mkfs.ext4 -q -m 0 -b 4096 "$scratch/image"
mount -o loop "$scratch/image" "$scratch/disk"
ONCEWARD_SMALL_DISK=$scratch/disk cargo test --workspace --test it -- --ignored on_a_real_disk --test-threads 1
