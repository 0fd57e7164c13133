"""The main table's figures as Markdown."""

from collections.abc import Callable, Iterator

from benchmarks import real
from benchmarks.output import figure, machine, markdown, times
from benchmarks.rounds import LIMIT, Row

OURS = ("ours", "drop-in")


def report(rows: list[Row], columns: list[str], programs: list[Row]) -> str:
    sections = _sections(rows, columns) if rows else ()
    return "\n\n".join([machine(), *sections, *([_real(programs)] if programs else ())])


def _real(rows: list[Row]) -> str:
    forms = list(dict.fromkeys(form for row in rows for form in real.PROGRAMS[row.kind]))
    ratios = ["drop-in to torch", "class to torch", "class to the best torch"]
    body = [
        [
            row.kind,
            *(_rate(row, form) for form in forms),
            times(row.ratio("drop-in", "torch")),
            times(row.ratio(real.CLASS, "torch")),
            times(row.ratio(real.CLASS, row.fastest_peer())),
        ]
        for row in rows
    ]
    return (
        f"### Real libraries, samples per second\n\n{markdown(['program', *forms, *ratios], body)}"
    )


def _sections(rows: list[Row], columns: list[str]) -> Iterator[str]:
    def table(title: str, names: list[str], cell: Callable[[Row, str], str]) -> str:
        body = [[row.name, *(cell(row, name) for name in names)] for row in rows]
        return f"### {title}\n\n{markdown(['workload', *names], body)}"

    loaders = [name for name in columns if name != LIMIT]
    ours = [name for name in columns if name in OURS]

    yield table("Samples per second", columns, _rate)
    if "torch" in loaders and len(loaders) > 1:
        others = [name for name in loaders if name != "torch"]
        yield table(
            "Ratio to torch with workers", others, lambda row, name: times(row.ratio(name, "torch"))
        )
    if ours and any(row.fastest_peer() for row in rows):
        yield table("Ratio to the fastest peer with the same workers", [*ours, "peer"], _lead)
    if loaders and LIMIT in columns:
        yield table("Share of the physical limit", loaders, _share)
    if loaders:
        yield table("Peak memory of all processes (PSS, MB)", loaders, _megabytes)


def _rate(row: Row, name: str) -> str:
    return "failed" if name in row.errors else figure(row.rate(name))


def _lead(row: Row, name: str) -> str:
    peer = row.fastest_peer()
    return (peer or "-") if name == "peer" else times(row.ratio(name, peer))


def _share(row: Row, name: str) -> str:
    share = row.ratio(name, LIMIT)
    return "-" if share is None else f"{share:.{0 if share >= 0.1 else 1}%}"


def _megabytes(row: Row, name: str) -> str:
    pss = row.pss(name)
    return figure(pss and pss / 1e6)
