"""The drafts of spcli 0.1.0, where a comment and a linear layer marked an untraced step."""

import json
import re

_STAND_IN = re.compile(
    r"(?P<comment># NOT TRACED: (?P<step>[^\r\n]*?)\. This stand-in only copies\.\s*)"
    r"- \{name: (?P<name>untraced(?:_\d+)?), op: linear,"
)


def upgraded_draft(text: str) -> str:
    """The config's text with each stand-in as an `untraced` layer, on the same line."""

    def untraced(found: re.Match[str]) -> str:
        step = json.dumps(found["step"].replace("$", "_"))
        return f"{found['comment']}- {{name: {found['name']}, op: untraced, step: {step},"

    return _STAND_IN.sub(untraced, text)
