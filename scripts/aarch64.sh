#!/usr/bin/env bash
# Runs the tests that need no server for aarch64 Linux, under qemu-user. Arguments go to the tests.
# It installs what it needs, so it expects Debian, root and micromamba. It needs Linux 6.7 or later.
set -euo pipefail
cd "$(dirname "$0")/.."
toolchain=$PWD/target/tools/aarch64
target=aarch64-unknown-linux-gnu
ls /usr/bin/{qemu-aarch64,aarch64-linux-gnu-gcc} >/dev/null 2>&1 || { apt-get update -qq &&
    apt-get install -qq -y --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross; }
[ -d "$toolchain" ] || micromamba create -q -y -p "$toolchain" -c conda-forge rust=1.94 "rust-std-$target=1.94"

export PATH=$toolchain/bin:$PATH QEMU_LD_PREFIX=/usr/aarch64-linux-gnu CARGO_TARGET_DIR=target/aarch64
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc

# The tests start other programs of this build, so the kernel must know the emulator. The rule matches
# the machine's number in an ELF header, and holds only in the namespace that is made below.
with_emulator() {
    mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
    echo ':aarch64:M:18:\xb7\x00::/usr/bin/qemu-aarch64:' >/proc/sys/fs/binfmt_misc/register
    exec "$@"
}
export -f with_emulator
# actix-web asks for a later Rust than conda-forge has for this target, but compiles with this one.
unshare --map-root-user --mount bash -ec 'with_emulator "$@"' - \
    cargo test --locked --workspace --exclude onceward-benches --target $target --ignore-rust-version \
    --lib --test it --no-fail-fast -- "$@"
