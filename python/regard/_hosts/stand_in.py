"""Takes the place of a method of one module, and of no other."""

from typing import Any, ClassVar, TypeVar

from torch import nn

_KEPT = "_regard_stand_ins"
# accelerate's device hooks wrap `forward`, and call it under this name.
_WRAPPED = "_old_forward"

Kind = TypeVar("Kind", bound="StandIn")


class StandIn:
    """Making one installs its `call`. It can be copied and pickled with its module.

    With a `partial` or a closure in its place, `torch.compile` would compile each layer anew.
    """

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.active = True  # If not, `call` must do just what `original` does.
        own = vars(module)
        name = _WRAPPED if self.method == "forward" and _WRAPPED in own else self.method
        self.replaced = own.get(name)
        own[name] = self.call
        own[_KEPT] = (self, *own.get(_KEPT, ()))

    @classmethod
    def on(cls: type[Kind], module: nn.Module) -> Kind:
        """The module's stand-in of this kind, which is made if there is none."""
        return next((x for x in vars(module).get(_KEPT, ()) if type(x) is cls), None) or cls(module)

    def call(self, *args: Any, **keywords: Any) -> Any:
        """What the module's callers get."""
        raise NotImplementedError

    def original(self, *args: Any, **keywords: Any) -> Any:
        """What they got before."""
        if self.replaced is not None:
            return self.replaced(*args, **keywords)
        return getattr(type(self.module), self.method)(self.module, *args, **keywords)

    def leave(self) -> None:
        """One that another library has wrapped since cannot be taken out, and only goes idle."""
        self.active = False
        own = vars(self.module)
        for name in (self.method, _WRAPPED):
            if own.get(name) != self.call:
                continue
            del own[name]
            if self.replaced is not None:
                own[name] = self.replaced
            elif name == _WRAPPED:
                own[name] = getattr(type(self.module), self.method).__get__(self.module)


def remove_stand_ins(model: nn.Module) -> None:
    """From all of its modules."""
    for module in model.modules():
        for stand_in in vars(module).pop(_KEPT, ()):
            stand_in.leave()
