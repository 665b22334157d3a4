"""Nested calls, one after another: plainly, traced with no exporter, and from a script."""

from opentelemetry.sdk.trace import TracerProvider

from benchmarks.costs._cases import Case, compare
from benchmarks.drivers import work
from benchmarks.measure import Stopwatch
from harness import Call, Extension, Harness
from harness_ext.codemode import CodeMode
from harness_ext.otel import Telemetry

scripts = Extension("scripts")
run_python = scripts.add(CodeMode([work.echo]))
SCRIPT = "total = 0\nfor i in range({n}):\n    total += await echo(i=i)\nprint(total)"


async def from_a_script(h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        printed = await h.call(Call(run_python.name, {"code": SCRIPT.format(n=n)}))
    assert str(sum(range(n))) in str(printed)
    work.Bodies.expect(n)
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case("plainly", work.nested, 1000),
        Case("with telemetry", work.nested, 1000, [Telemetry(TracerProvider())]),
        Case("from code mode", from_a_script, 1000, [scripts]),
    ]
    compare(__doc__, cases, work.bench)
