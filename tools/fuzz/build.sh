# Sourced by `run` and `sanitize`, which share one build with AddressSanitizer, debug assertions and overflow checks.
cd "$(dirname "${BASH_SOURCE[0]}")"

if ! command -v c++ >/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++ >/dev/null
fi

# Naming the target keeps these flags from build scripts and macros.
host=$(rustc --print host-tuple)
export RUSTC_BOOTSTRAP=1 CARGO_TARGET_DIR=$PWD/target
export RUSTFLAGS="--cfg gannet_sanitize -Zsanitizer=address -Cllvm-args=-asan-instrumentation-with-call-threshold=0"
export ASAN_OPTIONS=allocator_may_return_null=1:detect_odr_violation=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}
options=(--target "$host" -Zprofile-rustflags)

# The kernels go without coverage and without the standard library's checks, which would come with every vector.
options+=(--config 'profile.dev.package.gannet-kernels.rustflags=["-Zub-checks=no"]')
cover() {
    local flags
    flags=$(printf '"-Cllvm-args=-sanitizer-coverage-%s",' level=3 inline-8bit-counters pc-table "${@:2}")
    options+=(--config "profile.dev.package.$1.rustflags=[$flags\"-Cpasses=sancov-module\"]")
}
for package in gannet-core gannet-graph gannet-models gannet-science; do cover $package; done
# Tracing comparisons is slow, but finds the magic numbers of a file.
for package in gannet-io gannet-onnx rawzip; do cover $package trace-compares; done

instrumented() { cargo "$1" "${options[@]}" "${@:2}"; }
