#!/usr/bin/env bash
# Run the kernels' tests for 64-bit Arm under an emulator. It needs Debian 12 on x86-64, with `apt-get install qemu-user`.
# Python and the wheels for Arm go into .venv-arm, and nothing else is changed. It takes about 40 minutes.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v qemu-aarch64 >/dev/null || { echo "qemu-aarch64 is missing; apt-get install qemu-user" >&2; exit 2; }
make -s .venv/installed
arm=$PWD/.venv-arm

if [ ! -e "$arm/installed" ]; then
    mkdir -p "$arm"/{apt/lists/partial,apt/archives/partial,root/proc}
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$arm/apt"
        -o Dir::State::status=/dev/null -o Dir::Cache="$arm/apt" -o Debug::NoLocking=true)
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$arm"/apt/archives/*.deb; do dpkg-deb -x "$package" "$arm/root"; done
    # The oldest torch that is allowed is built for the CPU alone on Arm, and so is a small download.
    .venv/bin/uv pip install -q --python .venv --target "$arm/site" --python-version 3.11 \
        --python-platform aarch64-manylinux_2_36 -c <(.venv/bin/python .ci/floors.py | grep '^torch') -e . pytest
    # LLVM reads the CPU's features from this file, and qemu looks for it here before it takes the host's.
    printf 'Features\t: fp asimd asimddp\n' > "$arm/root/proc/cpuinfo"
    touch "$arm/installed"
fi

[ $# -gt 0 ] || set -- tests/kernels/test_{cpu,rows}.py tests/gemm/test_ideal.py tests/nn/test_{compiled,token}.py
# The tests that are left out start another Python, which qemu does not follow.
PYTHONPATH="$PWD/src:$arm/site" exec qemu-aarch64 -cpu neoverse-n1 -L "$arm/root" "$arm/root/usr/bin/python3.11" \
    -m pytest -q -k "not (cache or fork)" "$@"
