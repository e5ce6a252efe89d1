"""Decides whether a tensor can be freed, from what torch itself knows of its storage.

A recipe replaces a tensor only once nothing has written to it or to its ingredients, and nothing
ever can. Until then the tensor is held, so that any doubt is resolved by keeping it.

- Nothing has written: the storage is marked copy-on-write. With no clone alive that never copies,
  but the mark goes when any thread asks for a pointer to write through.
- Nothing ever can: the storage's use count shows no tensor but those that we hold.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from bn_ext._memory.saved import Geometry, Once, Saved, stream_of
from bn_ext._torch import autograd, memory


class Ingredient(NamedTuple):
    value: "Value"
    saved: Saved


class Recipe(Protocol):
    @property
    def ingredients(self) -> tuple[Ingredient, ...]: ...

    def __call__(self) -> Tensor: ...


class Fate(enum.Enum):
    OPEN = enum.auto()
    REMADE = enum.auto()  # freed, and made again from its recipe
    KEPT = enum.auto()  # held for backward anyway, where nothing can write to it
    UNFIT = enum.auto()  # left to autograd, and no recipe may use it


def mark(tensor: Tensor) -> bool:
    """Marks the tensor's storage copy-on-write, if it is ordinary memory of torch's own."""
    # One that cannot be resized is another library's, or has been shared with NumPy.
    if not tensor.untyped_storage().resizable() or memory.is_copy_on_write(tensor):
        return False
    try:
        memory.lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


class Value:
    """What a marked storage holds at one version, and everyone who needs it in backward."""

    def __init__(self, tensor: Tensor, recipe: Recipe | None, hooks: autograd.Hooks | None) -> None:
        self.recipe, self.hooks, self.fate = recipe, hooks, Fate.OPEN
        self.tensor: Any = tensor.detach()  # None once it has been overwritten
        self.storage: Any = tensor.untyped_storage()
        self.version, self.dtype = memory.version_of(tensor), tensor.dtype
        self.geometry, self.stream = Geometry.of(tensor), stream_of(tensor)
        # The longest chain of recipes that making it would run.
        self.depth: int = 0 if recipe is None else depth_of(recipe)
        self.for_autograd: list[weakref.ref[Saved]] = []
        self.for_recipes: list[weakref.ref[Saved]] = []
        self.other_streams: set[Any] = set()

    def is_untouched(self) -> bool:
        has_version = memory.version_of(self.tensor) == self.version
        return has_version and memory.is_copy_on_write(self.tensor)

    def has_view(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and not tensor.is_neg()

    def note_read(self) -> None:
        if (stream := stream_of(self.tensor)) != self.stream:
            self.other_streams.add(stream)
        # Some kernels ask for a pointer to write through, although they only read.
        mark(self.tensor)

    def save(self, saved: Saved, original: Tensor | None) -> None:
        """Takes over a view of the value that autograd is saving."""
        saved.hold_alias(original)
        saved.geometry = Geometry.of(saved.tensor)
        self.for_autograd.append(weakref.ref(saved))

    def as_ingredient(self, view: Tensor) -> Ingredient:
        saved = Saved(view.detach())
        saved.geometry = Geometry.of(view)
        self.for_recipes.append(weakref.ref(saved))
        return Ingredient(self, saved)

    def note_overwritten(self) -> None:
        """From now on only the recipe has the value."""
        self._let_go()
        for saved in _alive(self.for_recipes):
            saved.replace_by(None)

    def settle(self, is_last_chance: bool) -> None:
        """Decides the value's fate, if that is possible yet. Its ingredients must go first."""
        everyone = _alive(self.for_autograd + self.for_recipes)
        if self.tensor is not None:
            if memory.count_tensors_on(self.storage) != 1 + len(everyone):
                if is_last_chance:
                    self.give_up()
                return
            if not self.is_untouched():
                self.give_up()
                return
        fates = [each.value.fate for each in self.recipe.ingredients] if self.recipe else []
        if self.recipe is None or Fate.UNFIT in fates:
            self._keep(Fate.KEPT if _alive(self.for_autograd) else Fate.UNFIT)
        elif Fate.OPEN not in fates:
            whole = Once(functools.partial(_laid_out, self.recipe, self.geometry), self.stream)
            for saved in everyone:
                view = functools.partial(_view, whole, saved.geometry)
                saved.replace_by(whole if saved.geometry == self.geometry else view)
            self._let_go()
            self.fate, self.recipe = Fate.REMADE, None

    def give_up(self) -> None:
        self._keep(Fate.UNFIT)

    def _keep(self, fate: Fate) -> None:
        self._let_go()
        sources = {}
        for saved in _alive(self.for_autograd):
            saved.leave_to(self.hooks)
            sources[saved.geometry] = saved.source
        # The user's hooks may have moved the tensor, and may give it back only once.
        for saved in _alive(self.for_recipes) if self.hooks else ():
            if saved.geometry in sources:
                saved.replace_by(sources[saved.geometry])
            else:
                fate = Fate.UNFIT
        self.fate, self.recipe = fate, None

    def _let_go(self) -> None:
        if self.tensor is not None:
            self.tensor.data_ptr()  # takes the mark off
            # Code with several streams may count on a saved tensor to outlive its readers.
            for stream in self.other_streams:
                self.tensor.record_stream(stream)
        self.tensor = self.storage = None


def _alive(references: list[weakref.ref[Saved]]) -> list[Saved]:
    return [saved for each in references if (saved := each()) is not None]


def depth_of(recipe: Recipe) -> int:
    return 1 + max(each.value.depth for each in recipe.ingredients)


def _laid_out(recipe: Recipe, geometry: Geometry) -> Tensor:
    tensor = recipe()
    if tensor.stride() == geometry.stride:
        return tensor
    return tensor.new_empty_strided(geometry.size, geometry.stride).copy_(tensor)


def _view(whole: Callable[[], Tensor], geometry: Geometry) -> Tensor:
    return whole().as_strided(*geometry)
