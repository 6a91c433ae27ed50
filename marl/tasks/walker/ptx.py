"""The simulator as PTX, the assembly of NVIDIA's GPUs. Making it needs neither a GPU nor CUDA.

The kernels are first compiled to LLVM code for one copy to a thread. A kernel's width is fixed when its module is
imported, so that step runs this file in a process of its own, with ONE_LANE set. It is given the number of walkers,
and prints the code.
"""

import os
import re
import subprocess
import sys
from typing import Any

from llvmlite import binding
from numba import types
from numba.np.arrayobj import get_cfarray_intrinsic

from marl.compiling import cached_text
from marl.errors import say
from marl.tasks.walker import blocks, randomness
from marl.tasks.walker.constants import FIRST_HULL, PARTS
from marl.tasks.walker.engine import fingerprint
from marl.tasks.walker.lanes import ONE_LANE, WARP, kernel
from marl.tasks.walker.structs import cells_of, viewer
from marl.tasks.walker.world import BodyState, with_room_for

ENTRY = "walk"
RESTART, LOOK, STEP = range(3)  # the jobs
NUMBERS = 6  # the parameters of ENTRY are those of `work` after the first: this many numbers, and then pointers
_POINTED = [types.uint8, types.int64, types.int64, types.uint64, *[types.float32] * 10]
carray = get_cfarray_intrinsic("C", None)  # numba.carray itself needs reference counting

TRIPLE = "nvptx64-nvidia-cuda"
OLDEST = "sm_70"  # a driver compiles PTX for any later GPU
_NO_SIMD = {"NUMBA_LOOP_VECTORIZE": "0", "NUMBA_SLP_VECTORIZE": "0", "NUMBA_OPT": "1", "NUMBA_CPU_NAME": "generic"}


def _compiled(walkers: int) -> Any:
    as_world = viewer(with_room_for(walkers))
    cells = cells_of(with_room_for(walkers))
    saved = (FIRST_HULL + PARTS * walkers) * cells_of(BodyState)
    moved = (PARTS - 1) * walkers
    known = 2**16

    # fmt: off
    def work(
        copy: int, job: int, count: int, columns: int, normals: int, observed: int, vertices: int,
        chosen: Any, everyone: Any, seeds: Any, counters: Any, memory: Any, pose: Any, quantiles: Any,
        bodies: Any, ground: Any, actions: Any, noise: Any, observations: Any, rewards: Any, terminated: Any,
    ) -> int:
        if copy >= count or not chosen[copy]:
            return 0
        own = carray(everyone, count)[copy:][:1]
        streams = carray(counters, count)
        table = carray(bodies, (count, saved))
        heights = carray(ground, (count, columns))
        if job == RESTART:
            blocks.restart(table, heights, streams, own, carray(seeds, count)[copy:], carray(pose, saved), vertices)
            return 0
        errors = carray(noise, (count, normals))
        randomness.draw_normals(streams, own, carray(quantiles, known), errors[copy:])
        start = copy // WARP * WARP * cells + copy % WARP
        blocks.run_blocks(
            as_world(carray(memory, start + 1)[start:]), table, heights, own, own, job == STEP,
            carray(actions, (count, moved)), errors, carray(observations, (count, observed)),
            carray(rewards, (count, walkers)), carray(terminated, (count, walkers)),
        )
        return 0
    # fmt: on

    compiled: Any = kernel(work)
    compiled.compile((*[types.int64] * (1 + NUMBERS), *map(types.CPointer, _POINTED)))
    return compiled


def code_for(walkers: int) -> str:
    """Return LLVM code with a function ENTRY, in which each thread finds its copy. A block of threads is one warp."""
    compiled = _compiled(walkers)
    (signature,) = compiled.signatures
    code = re.sub(
        r'^target .*$|"(target-cpu|target-features)"="[^"]*"', "", compiled.inspect_llvm(signature), flags=re.M
    )
    kinds = ["i64"] * NUMBERS + ["ptr"] * len(_POINTED)
    parameters = ", ".join(f"{kind} %given{index}" for index, kind in enumerate(kinds))
    return f"""{code}
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @{ENTRY}({parameters}) {{
  %result = alloca i64
  %error = alloca ptr
  %warp = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = mul i32 %warp, {WARP}
  %number = add i32 %first, %thread
  %copy = zext i32 %number to i64
  call i32 @"{compiled.overloads[signature].fndesc.llvm_func_name}"(ptr %result, ptr %error, i64 %copy, {parameters})
  ret void
}}
"""


def one_lane_code(walkers: int) -> str:
    def compile_apart() -> str:
        say("Compiling the walker simulator for the GPU. This takes half a minute, once.")
        command = [sys.executable, "-m", "marl.tasks.walker.ptx", str(walkers)]
        variables = {ONE_LANE: "1"} | _NO_SIMD
        return subprocess.check_output(command, env=os.environ | variables, text=True)

    return cached_text(f"walkers-{walkers}-{fingerprint():x}.ll", compile_apart)


def ptx_for(walkers: int) -> str:
    return cached_text(f"walkers-{walkers}-{fingerprint():x}.ptx", lambda: _translated(one_lane_code(walkers)))


def _translated(code: str) -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(OLDEST, "+ptx70", opt=3)
    module = binding.parse_assembly(code)
    module.triple = TRIPLE
    module.data_layout = str(machine.target_data)
    for part in [*module.functions, *module.global_variables]:
        if not part.is_declaration and part.name != ENTRY:
            part.linkage = "internal"
            part.name = re.sub(r"\W", "_", part.name)  # PTX has no dots in its names
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


if __name__ == "__main__":
    print(code_for(int(sys.argv[1])))
