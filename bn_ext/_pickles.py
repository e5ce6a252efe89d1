"""The names by which pickles know bn_ext, beside the classes of `bn_ext.layers`. They stay."""

import sys
import types

from bn_ext._convert.classes import new_converted
from bn_ext._convert.placeholders import Placeholder
from bn_ext._convert.sequential import Sequential

# New pickles name this module.
new_converted.__module__ = Placeholder.__module__ = Sequential.__module__ = __name__

# Those of releases 0.1.0 and 0.2.0 name modules that are gone.
_OLD_NAMES: dict[str, dict[str, object]] = {
    "bn_ext.conversion": {"FoldedActivation": Placeholder},
    "bn_ext.adapters.classes": {"new_converted": new_converted},
    "bn_ext.adapters.sequential": {"Sequential": Sequential},
}
for _module, _names in _OLD_NAMES.items():
    sys.modules[_module] = types.ModuleType(_module)
    vars(sys.modules[_module]).update(_names)
