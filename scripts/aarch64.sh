#!/usr/bin/env bash
# Runs the tests that need no server for aarch64 Linux, under qemu-user. Arguments go to the tests.
# It installs what it needs, so it expects Debian, root and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
toolchain=$PWD/target/tools/aarch64
target=aarch64-unknown-linux-gnu
ls /usr/lib/binfmt.d/qemu-aarch64.conf /usr/bin/aarch64-linux-gnu-gcc >/dev/null 2>&1 ||
    { apt-get update -qq && apt-get install -qq -y qemu-user-binfmt gcc-aarch64-linux-gnu libc6-dev-arm64-cross; }
[ -d "$toolchain" ] || micromamba create -q -y -p "$toolchain" -c conda-forge rust=1.94 "rust-std-$target=1.94"
# The tests start other programs of this build, so the kernel must know the emulator. Where systemd runs, it does.
binfmt=/proc/sys/fs/binfmt_misc
[ -e $binfmt/register ] || mount -t binfmt_misc binfmt_misc $binfmt
[ -e $binfmt/qemu-aarch64 ] || cat /usr/lib/binfmt.d/qemu-aarch64.conf >$binfmt/register

export PATH=$toolchain/bin:$PATH QEMU_LD_PREFIX=/usr/aarch64-linux-gnu CARGO_TARGET_DIR=target/aarch64
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# actix-web asks for a later Rust than conda-forge has for this target, but compiles with this one.
cargo test --locked --workspace --exclude onceward-benches --target $target --ignore-rust-version \
    --lib --test it --no-fail-fast -- "$@"
