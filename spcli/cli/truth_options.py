"""The options that say how predicted classes are held against the truth."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.evaluate.scores import Evaluation


@dataclass(frozen=True)
class TruthOptions:
    classes: Annotated[
        str | None,
        Option(
            metavar="semantickitti|asprs|CONFIG",
            help="What the codes stand for.  [default: each code is a class]",
        ),
    ] = None
    label_field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="The field with classes. Twice for the predicted and the true one."
        ),
    ] = None
    ignore: Annotated[
        list[int] | None,
        Option(metavar="CODE", help="Leave out the points of this true code. Repeatable."),
    ] = None

    def evaluation(self, columns: str | None) -> "Evaluation":
        from spcli.evaluate.classes import class_map
        from spcli.evaluate.scores import Evaluation

        if len(self.label_field or ()) > 2:
            raise SpcliError("--label-field can be given once or twice")
        classes = class_map(self.classes)
        return Evaluation(classes, self.label_field or (), self.ignore or (), columns)
