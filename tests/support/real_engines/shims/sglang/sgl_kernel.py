"""Takes the place of SGLang's compiled kernels, which need a GPU. Every name imports, and none can be called."""

import sys
from importlib.machinery import ModuleSpec

import torch

__path__ = [f"{sys.base_prefix}/lib/python3.12/site-packages/sgl_kernel"]

# SGLang looks these up as it imports its models, whichever it then runs.
CPU_OPERATORS = [
    "apply_rotary_pos_emb_cpu",
    "conv3d_embed_cpu",
    "flash_attn_varlen_func",
    "fused_gdn_gating_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no CPU shim")

    return kernel


class SubmoduleFinder:
    """Makes each submodule in the same way, but for `scalar_type`, which is plain Python."""

    def find_spec(self, name, path, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.insert(0, SubmoduleFinder())
for operator in CPU_OPERATORS:
    setattr(torch.ops.sgl_kernel, operator, __getattr__(operator))


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


# The code for LoRA adapters pins memory on any device, and only a GPU's driver can.
torch.Tensor.pin_memory = lambda tensor: tensor
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
