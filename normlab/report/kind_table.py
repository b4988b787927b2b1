"""The manual's table of kinds: python -m normlab.report.kind_table"""

from normlab.core.finding import FAULT_KINDS, NOTE_KINDS, Kind
from normlab.report import dropped, kinds, notes, overwriting, raising


def markdown() -> str:
    values = [value for module in (dropped, notes, overwriting, raising) for value in vars(module).values()]
    causes: dict[str, str] = {}
    for kind in (*kinds.KINDS.values(), *values):
        if isinstance(kind, Kind):
            causes.setdefault(kind.name, kind.cause)
    tables = (
        "\n".join(
            [f"| {title} | Cause |", "|---|---|", *(f"| `{name}` | {causes[name]} |" for name in names)]
        )
        for title, names in (("Fault", FAULT_KINDS), ("Note", NOTE_KINDS))
    )
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(markdown())
