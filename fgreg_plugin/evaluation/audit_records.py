"""The findings of a data audit."""

from typing import Literal, NamedTuple

type IssueType = Literal[
    'label_error', 'exact_duplicate', 'near_duplicate', 'outlier', 'unreadable'
]


class AuditFinding(NamedTuple):
    """One suspected fault of one image.

    Attributes:
        path: The image's name within the dataset, which the report shows.
        file: Where the image is read from. It is never shown.
        issue_type: The kind of fault.
        label: The class that the data gives it.
        suggested_label: The class that it probably has, if that differs.
        score: The strength of the evidence; higher is more suspicious.
        related_path: An image to compare it with, such as the one that it duplicates.
        related_file: Where that image is read from.
    """

    path: str
    file: str
    issue_type: IssueType
    label: str
    suggested_label: str | None = None
    score: float | None = None
    related_path: str | None = None
    related_file: str | None = None
