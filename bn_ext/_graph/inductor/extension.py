"""Extends Inductor if it has the names that this needs. Otherwise it calls our operators as it
would anyone's."""

import functools

import torch

from bn_ext._torch import names

# A wrong layout only costs time, but a direct call takes part in Inductor's reuse of memory, which
# no test of names can vouch for. So that is only for the versions that it was tested on.
MAY_CALL_DIRECTLY = torch.__version__ < "2.15.0.dev0"

_NAMES = {
    "fx_passes.pre_grad": ["efficient_conv_bn_eval_pass"],
    "pattern_matcher": ["CallFunctionVarArgs", "Match.output_node", "register_graph_pattern"],
    "lowering": ["register_lowering", "fallback_handler"],
    "virtualized": ["V"],
    "codegen.wrapper": ["can_match_buffer_size"],
    "graph": ["GraphLowering.find_nodes_prefer_channels_last"],
    "ir": [
        "ExternKernel.realize_input",
        "FlexibleLayout",
        "InputsKernel",
        "IRNode.realize",
        "as_storage_and_layout",
        "get_stride_order",
        "is_storage_and_layout",
    ],
}
NEEDED = [f"torch._inductor.{module}:{name}" for module in _NAMES for name in _NAMES[module]]


def missing_names() -> list[str]:
    return [*names.MISSING, *(name for name in NEEDED if not names.exists(name))]


def describe() -> str:
    if lack := names.lack_of(missing_names()):
        return f"off, since {lack}"
    return "on" if MAY_CALL_DIRECTLY else "on, through registered operators, on an untested torch"


@functools.cache
def extend() -> None:
    """This imports Inductor, which takes seconds."""
    missing = missing_names()
    names.warn_of_lack("folds nothing into its norms under Inductor", missing)
    if not missing:
        from bn_ext._graph.inductor import patterns  # noqa: F401
