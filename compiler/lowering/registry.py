"""The table in which an op's lowering is registered against its definition."""

from collections.abc import Callable
from typing import Generic, TypeVar

from infc.errors import InfcError
from infc.ir.graph import Op
from infc.ir.ops.base import OPS, OpDef

_Result = TypeVar("_Result")


def unsupported(what: str) -> InfcError:
    return InfcError(f"Unsupported op: the model has a {what}. Choose a family that docs/models.md lists.")


class Lowerings(dict[type[OpDef], Callable[..., _Result]], Generic[_Result]):
    def register(self, *definitions: type[OpDef]) -> Callable[[Callable[..., _Result]], None]:
        return lambda lowering: self.update(dict.fromkeys(definitions, lowering))

    def of(self, op: Op) -> Callable[..., _Result]:
        if (definition := type(OPS[op.kind])) not in self:
            raise unsupported(f"{op.kind} that no pass could fuse, and that has no lowering of its own")
        return self[definition]
