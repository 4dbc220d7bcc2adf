"""JUnit XML: a test case for each run."""

from xml.etree.ElementTree import Element, SubElement, tostring

from indoubt.common.text import one_line, printable
from indoubt.history.report import Report
from indoubt.reports.story import describe_schedule


def render_junit(report: Report, title: str) -> bytes:
    suite = Element("testsuite", name=one_line(title), time=str(report.seconds))
    replays = {(finding.code, finding.effect): finding.replay for finding in report.findings}
    for run in report.graded_runs:
        name = one_line(run.name or describe_schedule(run.schedule))
        case = SubElement(suite, "testcase", classname=one_line(f"indoubt.{title}"), name=name)
        if run.violations:
            first = run.violations[0]
            lines = [f"{each.code}: {each.message}" for each in run.violations]
            failure = SubElement(case, "failure", type=first.code, message=one_line(first.message))
            failure.text = printable("\n".join([*lines, replays.get((first.code, first.effect)) or ""]))
        elif run.verdict != "recovered":
            # A safe stop is neither a success nor a failure.
            tag = "error" if run.verdict == "inconclusive" else "skipped"
            SubElement(case, tag, message=one_line(f"{run.verdict}: {'; '.join(run.reasons)}"))
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(1 for _ in suite.iter(tag))))
    suites = Element("testsuites")
    suites.append(suite)
    document: bytes = tostring(suites, encoding="utf-8", xml_declaration=True)
    return document
