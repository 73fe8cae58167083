"""The instruction sets that the kernels are compiled for, and the register tile that suits each."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from lorafleet_shard.errors import ModelError

VARIABLE = "LORAFLEET_CPU_TARGET"  # names a target to use in place of the best one
X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Target:
    """An instruction set, and the shape of the GEMM micro-kernel for it.

    The micro-kernel keeps `rows` x `panel` accumulators in registers, which is `rows * panel / lanes` of them. It needs
    a few more for the weights and for one input.
    """

    name: str
    triple: str  # LLVM's name for the architecture and the operating system
    cpu: str  # LLVM's name for the instruction set
    needs: tuple[str, ...]  # the features that a processor must report
    lanes: int  # float32 values in a register
    rows: int  # the tokens in a register tile
    panel: int  # the outputs in a register tile, and so in a packed panel of weights
    converts_float16: bool = True  # whether one instruction converts between float16 and float32

    def machine(self) -> llvm.TargetMachine:
        """LLVM's code generator for this target, which works on any host."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, opt=3, reloc="pic", jit=True)


_X86_V3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# The best comes first.
TARGETS = (
    Target("avx512", X86, "x86-64-v4", _X86_V4, lanes=16, rows=8, panel=32),  # 16 of 32 registers
    Target("avx2", X86, "x86-64-v3", _X86_V3, lanes=8, rows=6, panel=16),  # 12 of 16
    Target("sse2", X86, "x86-64", (), lanes=4, rows=2, panel=16, converts_float16=False),  # 8 of 16
    Target("neon", ARM, "generic", (), lanes=4, rows=5, panel=16),  # 20 of 32
)


def runnable() -> list[Target]:
    """The targets whose code this processor can run."""
    architecture = llvm.get_process_triple().partition("-")[0]
    own = [target for target in TARGETS if target.triple.startswith(f"{architecture}-")]
    # Only x86 is asked for its features. On Arm, LLVM cannot always read them.
    return [target for target in own if all(llvm.get_host_cpu_features().get(need) for need in target.needs)]


@cache
def current() -> Target:
    """The target that the environment names, or else the best one that this processor can run."""
    targets = {target.name: target for target in runnable()}
    if not targets:
        raise ModelError(f"the CPU kernels need an x86-64 or 64-bit Arm processor; this is {llvm.get_process_triple()}")
    name = os.environ.get(VARIABLE, "").lower() or next(iter(targets))
    if name not in targets:
        raise ModelError(f"{VARIABLE} is {name!r}, but this processor can run only these: {', '.join(targets)}")
    return targets[name]
