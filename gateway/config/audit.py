"""The `audit` section of config.yaml."""

from typing import Annotated, Literal

from gateway.config.files import AnyCase, Seconds, Section, Size


class AuditSettings(Section):
    output: Annotated[Literal["files", "stdout", "both"], AnyCase] = "files"
    console: bool = True
    """One readable line a request, on standard error."""
    retention: Seconds = 90 * 86_400
    max_size: Size = 2 * 10**9
    """Of all the files together. The oldest go first."""
    store_text: bool = False
    """Keep the opening of each message, and the summary, for `winnow explain` and the dashboard."""
