"""Our layers under `fx.symbolic_trace`."""

from typing import Any

from torch import nn

from bn_ext._torch.modules import has_hooks


def as_graph_node(layer: nn.Module, owner: Any, input: Any, extras: dict[str, Any]) -> Any:
    """One node for the `forward` that the class `owner` defines. Stock's layers are leaves too."""
    tracer, path = input.tracer, input.tracer.path_of_module(layer)
    given = {name: value for name, value in extras.items() if value is not None}
    is_bare = type(layer).forward is owner.forward and type(layer).__call__ is nn.Module.__call__
    if is_bare and not has_hooks(layer):
        return tracer.create_proxy("call_module", path, (input,), given)
    # The tracer has recorded the hooks or a subclass's own code, which must not run a second time.
    module = tracer.create_proxy("get_attr", path, (), {})
    return tracer.create_proxy("call_method", owner._traced_method, (module, input), given)
