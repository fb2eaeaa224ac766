#!/usr/bin/env bash
# Runs random cells on emulated Arm CPUs, with and without bfloat16, and compares with this CPU.
# It needs x86-64 Linux with qemu-user and micromamba, and the project's environment on the PATH.
# Emulation says nothing about speed or about memory ordering.
#
#     tests/emulated_arm.sh DIRECTORY     # Arm's Python and wheels are unpacked there, once
set -euo pipefail
directory=$(realpath -m "$1")
cd "$(dirname "$0")/.."

if [ ! -d "$directory/root" ]; then
  micromamba create -q -y -p "$directory/root" --platform linux-aarch64 -c conda-forge \
    python=3.14 sysroot_linux-aarch64 libstdcxx
fi
if [ ! -d "$directory/site" ]; then
  python -m pip install -q --target "$directory/site" --only-binary=:all: -c constraints.txt \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 llvmlite numpy platformdirs
fi

run_on_arm() {
  PYTHONPATH="$PWD:$directory/site" SEQMNIST_CACHE="$directory/cache" \
    qemu-aarch64 -cpu "$1" -L "$directory/root/aarch64-conda-linux-gnu/sysroot" \
    "$directory/root/bin/python3.14" "${@:2}"
}

for configuration in "neoverse-n1 float32 Float32" "neoverse-n1 bfloat16 Bfloat16" "max,sve=off bfloat16 ArmBfloat16"; do
  read -r cpu precision operand_type <<<"$configuration"
  run_on_arm "$cpu" -c "from seqmnist.backends.cpu.options import CpuOptions
assert repr(CpuOptions(precision='$precision').dtype) == '$operand_type'"
  run_on_arm "$cpu" -m tests.compiler.random_cells "$directory/arm.pickle" "$precision" 0 1 2 3 4
  python -m tests.compiler.random_cells "$directory/host.pickle" "$precision" 0 1 2 3 4
  python - "$directory" "$configuration" <<'END'
import pickle, statistics, sys
from pathlib import Path
from tests.compiler.random_cells import compute_max_error
arm, host = (pickle.loads(Path(sys.argv[1], f"{name}.pickle").read_bytes()) for name in ("arm", "host"))
errors = list(map(compute_max_error, arm, host))
print(f"{sys.argv[2]}: median difference {statistics.median(errors):.1e}, largest {max(errors):.1e}")
assert statistics.median(errors) < 1e-5
# In bfloat16, a sum that differs in its last bit may round to the neighboring operand.
assert max(errors) < (1e-5 if "float32" in sys.argv[2] else 1e-2)
END
done
