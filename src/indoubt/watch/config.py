"""From `watch.toml` to values that are known to make sense."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from indoubt.common.durations import parse_duration
from indoubt.common.inputs import InputError, at, convert_table, read_toml, refuse_newer
from indoubt.ledger.backend import default_database
from indoubt.ledger.tables import check_name
from indoubt.watch.connect import is_plain
from indoubt.watch.plans import Duration, Terms, WrittenTerms, read_terms
from indoubt.watch.receipts import job_name
from indoubt.watch.sources import Source, is_url

CONFIG_NAME = "watch.toml"
CONFIG_VERSION = 1
DEFAULT_DOUBT_LIMIT_SECONDS = 900.0

_SOURCE_EXAMPLE = '{ file = "deploy/generation" } or { url = "https://..." }'


class Config(Struct, kw_only=True):
    jobs: dict[str, Terms] = {}
    generations: dict[str, Source] = {}
    receipts: str | None = None
    clock: str | None = None
    ping: str | None = None
    markers: str | None = None
    doubt_limit: float = DEFAULT_DOUBT_LIMIT_SECONDS
    keep: float | None = None
    produces: dict[str, list[str]] = {}
    alerts: list[str] = []
    changed: float = 0


class _Document(Struct, kw_only=True):
    version: int = CONFIG_VERSION
    receipts: str | None = None
    clock: str | None = None
    ping: str | None = None
    markers: str | None = None
    doubt_limit: Duration = None
    keep: Duration = None
    alerts: list[str] = []
    jobs: Annotated[dict[str, Any], Meta(examples=['[jobs.export] with cron = "30 2 * * *"'])] = {}


class _Job(WrittenTerms, kw_only=True):
    generation: Annotated[str | dict[str, Any] | None, Meta(examples=[_SOURCE_EXAMPLE])] = None
    produces: Annotated[str | list[str], Meta(examples=['"backups/*.tar.gz"'])] = []


class _Source(Struct, kw_only=True):
    file: str | None = None
    url: str | None = None
    max_age: Duration = None


def default_location(config: Config) -> tuple[str, bool]:
    """Where receipts are kept, and whether that is a plain file."""
    return (default_database(), False) if config.receipts is None else (config.receipts, is_plain(config.receipts))


def find_config(named: str | None, only_job: str | None = None) -> Config:
    path = Path(named or CONFIG_NAME)
    return load_config(path, only_job) if named or path.exists() else Config()


def load_config(path: Path, only_job: str | None = None) -> Config:
    """With `only_job`, a slip in another job's table does no harm."""
    config = read_toml(path, lambda table: _convert(table, path.absolute().parent, only_job))
    config.changed = max(path.stat().st_mtime, path.stat().st_ctime)
    return config


def _convert(table: dict[str, Any], folder: Path, only_job: str | None) -> Config:
    refuse_newer(table.get("version"), CONFIG_VERSION)
    document = convert_table(_Document, table, "")
    if document.ping is not None and not is_url(document.ping):
        raise InputError("ping: expected an http:// or https:// URL")
    config = Config(
        receipts=document.receipts and _located(document.receipts, folder),
        markers=document.markers and _located(document.markers, folder),
        clock=document.clock,
        ping=document.ping,
        alerts=document.alerts,
    )
    if document.doubt_limit is not None:
        config.doubt_limit = _duration("doubt_limit", document.doubt_limit)
    if document.keep is not None:
        with at("keep"):
            config.keep = parse_duration(document.keep)
    for spelled, written in document.jobs.items():
        name, place = job_name(spelled), f"jobs.{spelled}"
        if only_job is not None and name != job_name(only_job):
            continue
        with at("jobs"):
            check_name("job", name)
        if isinstance(written, dict) and isinstance(written.get("since"), date):
            written["since"] = written["since"].isoformat()
        job = convert_table(_Job, written, place)
        config.jobs[name] = read_terms(job, f"{place}.")
        patterns = [job.produces] if isinstance(job.produces, str) else job.produces
        config.produces[name] = [_located(pattern, folder) for pattern in patterns]
        if job.generation is not None:
            config.generations[name] = _read_source(job.generation, f"{place}.generation", folder)
    return config


def _read_source(written: str | dict[str, Any], place: str, folder: Path) -> Source:
    if isinstance(written, str) and not is_url(written):
        raise InputError(f"{place}: a copy here would go out of date unnoticed; name its source: {_SOURCE_EXAMPLE}")
    source = _Source(url=written) if isinstance(written, str) else convert_table(_Source, written, place)
    if (source.file is None) == (source.url is None) or (source.url is not None and not is_url(source.url)):
        raise InputError(f"{place}: write it like {_SOURCE_EXAMPLE}")
    max_age = None if source.max_age is None else _duration(f"{place}.max_age", source.max_age)
    return Source(_located(source.url or str(source.file), folder), max_age)


def _duration(place: str, value: float | str) -> float:
    with at(place):
        return parse_duration(value, may_be_zero=True)


def _located(location: str, folder: Path) -> str:
    """Beside the config, since cron starts a job in another folder."""
    return location if "://" in location else str(folder / Path(location).expanduser())
