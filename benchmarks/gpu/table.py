"""The benchmark's summary, in Markdown."""

from cases import CASES, MATRIX_RATE, WORKLOADS

GIB = 1 << 30
ABSENT = "-"
COLUMNS = (
    "Workload",
    "Times as fast",
    "Tokens a second",
    "Peak GiB",
    "Our estimate, GiB",
    "Our fraction of the matrix rate",
    "Loss distance",
    "TRL's micro-batch",
)


def _passed(results, workload, side):
    names = [name for name, case in CASES.items() if case.workload == workload and case.side == side]
    return [results.get(name) for name in names if results.status(name) == "passed"]


def _both(ours, peer, describe):
    return " / ".join(describe(result) if result else ABSENT for result in (ours, peer))


def _loss_distance(workload, ours, peer):
    if workload.samples or not (ours and peer):  # each side samples responses of its own
        return ABSENT
    return f"{max(abs(loss - other) for loss, other in zip(ours['losses'], peer['losses'], strict=True)):.1e}"


def _peer_choice(results, workload, peer):
    if not peer:
        return ABSENT
    names = [name for name, case in CASES.items() if case.workload == workload and case.side == "trl"]
    tried = sum(results.status(name) in ("passed", "skipped") for name in names)
    checkpointing = ", checkpointed" if peer["checkpointing"] else ""
    return f"{peer['micro_batch']}{checkpointing} ({tried} of {len(names)} sizes tried)"


def _row(results, workload, matrix_rate):
    """None if neither side has a result."""
    ours = next(iter(_passed(results, workload, "ours")), None)
    peer = max(_passed(results, workload, "trl"), key=lambda result: result["tokens_per_second"], default=None)
    if not (ours or peer):
        return None
    estimate = ours and f"{ours['estimated_bytes'] / GIB:.1f} ({ours['estimated_bytes'] / ours['peak_bytes'] - 1:+.0%})"
    return [
        workload.name,
        f"{ours['tokens_per_second'] / peer['tokens_per_second']:.2f}" if ours and peer else ABSENT,
        _both(ours, peer, lambda result: f"{result['tokens_per_second']:,.0f}"),
        _both(ours, peer, lambda result: f"{result['peak_bytes'] / GIB:.1f}"),
        estimate or ABSENT,
        f"{ours['operations_per_second'] / matrix_rate:.0%}" if ours and matrix_rate else ABSENT,
        _loss_distance(workload, ours, peer),
        _peer_choice(results, workload, peer),
    ]


def _remarks(results):
    for name in (MATRIX_RATE, *CASES):
        result = results.get(name) or {}
        if "reason" in result:
            yield f"- {name} {result['status']}: {result['reason']}"
        for warning in dict.fromkeys(result.get("warnings", ())):
            yield f"- {name} warned: {warning}"


def summary(results, conditions):
    """`conditions` are the lines that go above the table."""
    matrix_rate = (results.get(MATRIX_RATE) or {}).get("operations_per_second")
    if matrix_rate:
        conditions = [*conditions, f"Large matrix products reach {matrix_rate / 1e12:.3g} TFLOP/s."]
    rows = filter(None, (_row(results, workload, matrix_rate) for workload in WORKLOADS))
    table = ["| " + " | ".join(cells) + " |" for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows)]
    lines = [*(f"- {line}" for line in conditions), "", "Pairs are ours / TRL's.", "", *table, "", *_remarks(results)]
    return "\n".join(lines).rstrip() + "\n"


def profiles(results):
    tables = {name: (results.get(name) or {}).get("profile") for name in CASES}
    return "".join(f"{name}\n{table}\n" for name, table in tables.items() if table)
