"""The simulator as PTX, the assembly of NVIDIA's GPUs. Making it needs neither a GPU nor CUDA."""

import os
import re
import subprocess
import sys

from llvmlite import binding

from marl.compiling import cached_text
from marl.errors import say
from marl.tasks.walker.compiled import fingerprint
from marl.tasks.walker.lanes import ONE_LANE
from marl.tasks.walker.one_lane import ENTRY

TRIPLE, OLDEST = "nvptx64-nvidia-cuda", "sm_70"  # a driver compiles PTX for any later GPU
_NO_SIMD = {"NUMBA_LOOP_VECTORIZE": "0", "NUMBA_SLP_VECTORIZE": "0", "NUMBA_OPT": "1", "NUMBA_CPU_NAME": "generic"}


def one_lane_code(walkers: int) -> str:
    def compile_apart() -> str:
        say("Compiling the walker simulator for the GPU. This takes half a minute, once.")
        command, variables = (
            [sys.executable, "-m", "marl.tasks.walker.one_lane", str(walkers)],
            {ONE_LANE: "1"} | _NO_SIMD,
        )
        return subprocess.check_output(command, env=os.environ | variables, text=True)

    return cached_text(f"walkers-{walkers}-{fingerprint():x}.ll", compile_apart)


def ptx_for(walkers: int) -> str:
    return cached_text(f"walkers-{walkers}-{fingerprint():x}.ptx", lambda: _translated(one_lane_code(walkers)))


def _translated(code: str) -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(OLDEST, "+ptx70", opt=3)
    module = binding.parse_assembly(code)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    for part in [*module.functions, *module.global_variables]:
        if not part.is_declaration and part.name != ENTRY:
            part.linkage, part.name = "internal", re.sub(r"\W", "_", part.name)  # PTX has no dots in its names
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)
