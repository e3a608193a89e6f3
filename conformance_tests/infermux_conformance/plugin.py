"""The suite's pytest options and report. Every pytest run beside infermux loads this, so it is light."""

import importlib.metadata
import json
from pathlib import Path

import pytest

from infermux_conformance.clauses import NOT_APPLICABLE, UNTESTED

_REPORT_VERSION = 1
# A clause's tests may differ; the clause gets the first of these that any of them has.
_OUTCOMES = ("failed", "known failure", "passed", NOT_APPLICABLE)
# A wrong decoder fails most other clauses too, and its own say best what is wrong.
_FIRST_LETTERS = "DH"
#: What the suite learnt of the engine, for the report.
FACTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    group = parser.getgroup("infermux", "the infermux conformance suite (--pyargs infermux_conformance)")
    group.addoption("--infermux-backend", help="the backend to test")
    group.addoption("--infermux-device", help="the device to test it on")
    group.addoption("--infermux-allow-emulation", action="store_true", help="accept an emulated device")
    group.addoption("--infermux-model", type=Path, help="the suite's checkpoint in the backend's own format")
    group.addoption("--infermux-config", type=Path, help="a config file with the backend's own options")
    group.addoption(
        "--infermux-clause", action="append", help="run only this clause or letter; may be repeated"
    )
    group.addoption("--infermux-family", help="use this family, such as qwen3.5-moe, for the suite's model")
    group.addoption("--infermux-known-failures", type=Path, help="a file with one clause a line")
    group.addoption("--infermux-report", type=Path, help="write the outcome of each clause as JSON")


def pytest_configure(config):
    config.addinivalue_line("markers", "infermux_clause(number, *needs): a clause of the backend contract")
    config.stash[FACTS] = {}
    if config.getoption("infermux_backend"):
        config.pluginmanager.register(_Verdicts(config))


class _Verdicts:
    def __init__(self, config):
        self._config = config
        self._clauses = {}
        self._untested = {}
        self._known = _read_known_failures(config.getoption("infermux_known_failures"))

    def pytest_collection_modifyitems(self, items):
        wanted = {number.upper() for number in self._config.getoption("infermux_clause") or ()}
        numbers = set(filter(None, map(_number, items)))
        letters = {number[0] for number in numbers}
        if unknown := (wanted - letters | self._known.keys()) - numbers:
            raise pytest.UsageError(f"The contract has no clause {', '.join(sorted(unknown))}.")
        if wanted:
            items[:] = [
                item for item in items if _number(item) and wanted & {_number(item), _number(item)[0]}
            ]
        items.sort(key=lambda item: f"{_FIRST_LETTERS}{(letter := (_number(item) or '-')[0])}".index(letter))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if not (number := _number(item)) or (report.passed and report.when != "call"):
            return report
        text = " ".join(item.function.__doc__.split())
        detail = str(call.excinfo.value) if call.excinfo else ""
        outcome = report.outcome
        if report.skipped and detail.startswith((NOT_APPLICABLE, UNTESTED)):
            outcome = NOT_APPLICABLE
            if detail.startswith(UNTESTED):
                self._untested[number] = detail
        elif report.skipped:
            report.outcome, report.longrepr, outcome = "failed", f"A skip is a failure: {detail}", "failed"
            vars(report).pop("wasxfail", None)
        if outcome == "failed":
            report.sections.append((f"broken clause {number}", text))
            if number in self._known and report.when == "call":
                report.outcome, report.wasxfail, outcome = "skipped", self._known[number], "known failure"
        report.infermux_outcome = UNTESTED if detail.startswith(UNTESTED) else outcome
        needs = item.get_closest_marker("infermux_clause").args[1:]
        entry = self._clauses.setdefault(
            number, {"clause": number, "text": text, "needs": needs, "outcome": outcome, "detail": detail}
        )
        if _OUTCOMES.index(outcome) < _OUTCOMES.index(entry["outcome"]):
            entry.update(outcome=outcome, detail=detail)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        if (outcome := getattr(report, "infermux_outcome", None)) in (NOT_APPLICABLE, UNTESTED):
            return outcome, "-" if outcome == NOT_APPLICABLE else "?", outcome.upper()
        return None

    def pytest_sessionfinish(self, session):
        for number in self._known.keys() & self._clauses.keys():
            if self._clauses[number]["outcome"] == "passed":
                self._clauses[number].update(
                    outcome="failed", detail="It passes: drop it from the known failures."
                )
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if path := self._config.getoption("infermux_report"):
            report = {
                "version": _REPORT_VERSION,
                "infermux": importlib.metadata.version("infermux"),
                "backend": self._config.getoption("infermux_backend"),
                **self._config.stash[FACTS],
                "passed": session.exitstatus == pytest.ExitCode.OK,
                "complete": self._is_complete(session),
                "untested": list(self._untested),
                "clauses": list(self._clauses.values()),
            }
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(report, indent=2, ensure_ascii=False), encoding="utf-8")

    def _is_complete(self, session):
        narrowed = any(map(self._config.getoption, ("infermux_clause", "infermux_family", "keyword")))
        ended = (
            session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            and not session.shouldfail
        )
        return bool(self._clauses) and ended and not narrowed and not self._untested

    def pytest_terminal_summary(self, terminalreporter):
        for number, detail in self._untested.items():
            terminalreporter.line(f"{number} {detail:.300}")
        if self._untested:
            terminalreporter.line("This run is not complete.")
        for entry in self._clauses.values():
            if entry["outcome"] in ("failed", "known failure"):
                terminalreporter.line(f"{entry['clause']} {entry['outcome']}: {entry['text']}")
                terminalreporter.line(f"    {entry['detail'].partition(chr(10))[0]:.300}")


def _number(item):
    marker = item.get_closest_marker("infermux_clause")
    return marker and marker.args[0]


def _read_known_failures(path):
    """A line holds a clause's number and then, if wanted, a reason. `#` starts a comment."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path else []
    except (OSError, UnicodeDecodeError) as error:
        raise pytest.UsageError(f"Cannot read the known failures in {path} as UTF-8 text: {error}") from None
    entries = [line.partition("#")[0].split() for line in lines]
    return {words[0].upper().rstrip(":,"): " ".join(words[1:]) for words in entries if words}
