#!/usr/bin/env bash
# Runs this bundle's test programs, or those named, and fails if any does.
#
#   run-tests.sh [PROGRAM...] [-- ARGUMENTS FOR EACH]
#
# TIME_LIMIT is the seconds that each program may take.
set -u
shopt -s nullglob
here=$(cd "$(dirname "$0")" && pwd)
export PATH="$here:$PATH"
# This machine is meant to have a GPU, so a test that finds none fails.
export OUTRIGGER_TEST_REQUIRE="${OUTRIGGER_TEST_REQUIRE-gpu}"
[ ! -f "$here/nccl-client.ptx" ] || export OUTRIGGER_NCCL_CLIENT="$here/nccl-client.ptx"
# With the default of 8 hardware queues, a driver mover's stream soon shares one with a waiting launch.
export CUDA_DEVICE_MAX_CONNECTIONS="${CUDA_DEVICE_MAX_CONNECTIONS:-32}"

programs=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    programs+=("$here/tests/${1##*/}")
    shift
done
[ $# -eq 0 ] || shift
[ ${#programs[@]} -gt 0 ] || programs=("$here"/tests/*)
if [ ${#programs[@]} -eq 0 ]; then
    echo "error: this bundle holds no tests" >&2
    exit 1
fi

failed=()
for program in "${programs[@]}"; do
    name=${program##*/}
    echo "==> $name"
    timeout --foreground --kill-after=5 "${TIME_LIMIT:-300}" "$program" "$@"
    case $? in
        0) ;;
        124 | 137) failed+=("$name (out of time, or killed)") ;;
        *) failed+=("$name") ;;
    esac
done

if [ ${#failed[@]} -gt 0 ]; then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "all ${#programs[@]} test programs passed"
