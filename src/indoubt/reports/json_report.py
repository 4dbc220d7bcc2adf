"""The report as one JSON object."""

from typing import Any

import msgspec

from indoubt.common.text import as_json
from indoubt.history.report import Finding, Report
from indoubt.reports.advice import EXIT_CODE_NOTE, fix_for
from indoubt.reports.story import describe_event, tell_story


def render_json(report: Report) -> bytes:
    fields = msgspec.structs.asdict(report)
    del fields["history"], fields["agent_output"], fields["graded_runs"], fields["headline"]
    fields["findings"] = [_finding(finding) for finding in report.findings]
    return as_json(fields)


def _finding(finding: Finding) -> dict[str, Any]:
    fields = msgspec.structs.asdict(finding)
    history = fields.pop("history")
    return fields | {
        "story": [f"{event.actor} {describe_event(event, history)}" for event in tell_story(finding)],
        "fix": fix_for(finding),
        "note": EXIT_CODE_NOTE if finding.rests_on_exit_code else None,
    }
