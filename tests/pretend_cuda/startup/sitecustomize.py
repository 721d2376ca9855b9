"""Python runs this at each start, so every process of a job gets the device when it first imports torch."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from pkgutil import resolve_name

ROOT = Path(__file__).parents[3]
AFTER_IMPORT = {
    "torch": "tests.pretend_cuda.device:install",
    "triton.runtime.interpreter": "tests.pretend_cuda.triton_launches:check_pointers",
    "pepo_rl.model.kernels": "tests.pretend_cuda.triton_launches:spare_the_interpreter",
    "pepo_workers.cluster.workers": "tests.pretend_cuda.patching:follow_rays_threads",
}


class PatchingFinder:
    def find_spec(self, name, path=None, target=None):
        if name not in AFTER_IMPORT or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            if "tests" not in sys.modules:  # a worker's folder need not be the checkout
                sys.modules["tests"] = module_from_spec(PathFinder.find_spec("tests", [str(ROOT)]))
            resolve_name(AFTER_IMPORT[name])(module)

        spec.loader.exec_module = load_and_patch
        return spec


os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cuda")
sys.meta_path.insert(0, PatchingFinder())
