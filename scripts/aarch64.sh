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
# actix-web brings in crates that need Rust 1.95, which conda-forge lacks for this target. These features are what they use of it.
export RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Awarnings -Zcrate-attr=feature(atomic_try_update,cfg_select,ptr_as_ref_unchecked)'

# The tests start other programs of this build, so the kernel must know the emulator. The rule matches
# the machine's number in an ELF header, and holds only in the namespace that is made below.
with_emulator() {
    mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
    echo ':aarch64:M:18:\xb7\x00::/usr/bin/qemu-aarch64:' >/proc/sys/fs/binfmt_misc/register
    exec "$@"
}
export -f with_emulator
# Two tests cannot pass in the emulator: it counts its own memory as the program's, and it aborts when a forked child starts a thread.
skipped=(--skip never_holds_them_all_in_memory --skip a_forked_child_is_refused)
unshare --map-root-user --mount bash -ec 'with_emulator "$@"' - \
    cargo test --locked --workspace --exclude onceward-benches --target $target --ignore-rust-version \
    --lib --test it --no-fail-fast -- "${skipped[@]}" "$@"
