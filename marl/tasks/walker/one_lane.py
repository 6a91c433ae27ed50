"""The kernels for one copy to a thread, as LLVM code that any target can take.

A kernel's width is fixed when its module is imported. So `python -m` runs this in a process of its own, with ONE_LANE
set. It is given the number of walkers, and prints the code.
"""

import re
import sys
from typing import Any

from numba import types
from numba.np.arrayobj import get_cfarray_intrinsic

from marl.tasks.walker import blocks, randomness
from marl.tasks.walker.constants import FIRST_HULL, PARTS
from marl.tasks.walker.lanes import WARP, kernel
from marl.tasks.walker.structs import cells_of, viewer
from marl.tasks.walker.world import BodyState, with_room_for

ENTRY = "walk"
RESTART, LOOK, STEP = range(3)  # the jobs
NUMBERS = 5  # the parameters of ENTRY are those of `work` after the first: this many numbers, and then pointers
_POINTED = [types.uint8, types.int64, types.int64, types.uint64, *[types.float32] * 10]
carray = get_cfarray_intrinsic("C", None)  # numba.carray itself needs reference counting


def _compiled(walkers: int) -> Any:
    as_world, cells = viewer(with_room_for(walkers)), cells_of(with_room_for(walkers))
    saved, moved, known = (FIRST_HULL + PARTS * walkers) * cells_of(BodyState), (PARTS - 1) * walkers, 2**16

    # fmt: off
    def work(
        copy: int, job: int, count: int, columns: int, normals: int, observed: int,
        chosen: Any, everyone: Any, seeds: Any, counters: Any, memory: Any, pose: Any, quantiles: Any,
        bodies: Any, ground: Any, actions: Any, noise: Any, observations: Any, rewards: Any, terminated: Any,
    ) -> int:
        if copy >= count or not chosen[copy]:
            return 0
        own, streams = carray(everyone, count)[copy:][:1], carray(counters, count)
        table, heights = carray(bodies, (count, saved)), carray(ground, (count, columns))
        if job == RESTART:
            blocks.restart(table, heights, streams, own, carray(seeds, count)[copy:], carray(pose, saved))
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
    """With a function ENTRY, in which a thread finds its copy. A block of threads is one warp."""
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


if __name__ == "__main__":
    print(code_for(int(sys.argv[1])))
