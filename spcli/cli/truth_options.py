"""The options that say how predicted classes are scored against the truth."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.evaluate.scores import Evaluation

Ignore = Annotated[
    list[int] | None,
    Option(metavar="CODE", help="Leave out the points of this true code. Repeatable."),
]


@dataclass(frozen=True)
class TruthOptions:
    classes: Annotated[
        str | None,
        Option(
            metavar="asprs|ground|semantickitti|nuscenes|CONFIG",
            help="What the codes stand for.  [default: each code is a class]",
        ),
    ] = None
    label_field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The field with classes. Give it twice for the predicted and the true one.  "
            "[default: the one that `run` wrote, or classification, label or class]",
        ),
    ] = None
    ignore: Ignore = None

    def evaluation(self, columns: str | None) -> "Evaluation":
        """`columns` names the columns of files without a header."""
        from spcli.evaluate.classes import class_map
        from spcli.evaluate.reading import Rules
        from spcli.evaluate.scores import Evaluation
        from spcli.inputs.reader import CloudReader

        if len(self.label_field or ()) > 2:
            raise SpcliError("--label-field can be given once or twice")
        classes, reader = class_map(self.classes), CloudReader(columns)
        return Evaluation(Rules(classes, self.label_field or (), self.ignore or (), reader))
