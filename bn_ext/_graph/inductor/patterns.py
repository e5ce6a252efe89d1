"""Has Inductor run the folding pass."""

from typing import Any

from torch._inductor.fx_passes.pre_grad import efficient_conv_bn_eval_pass
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

from bn_ext._graph.fusion import NORMS, fold


def _fold(match: Match, *_: Any) -> None:
    fold(match.output_node())


# No other list of patterns runs before autograd unless the user's configuration names it.
for _norm in NORMS:
    register_graph_pattern(CallFunctionVarArgs(_norm), pass_dict=efficient_conv_bn_eval_pass)(_fold)
