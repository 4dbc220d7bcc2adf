"""Transactional effects per second, beside a DBOS transaction and one bare commit, all fully durable, in one run."""

import sqlite3

import psycopg
import sqlalchemy
from dbos import DBOS, SQLAlchemyDatasource
from ledger_speed import new_order
from measure import databases, rates
from sqlalchemy.orm import Session

from indoubt import Ledger

from ledgers import run_sql  # isort: skip

INSERT = sqlalchemy.text("INSERT INTO refunds VALUES (:id, 40)")


def with_table(location):
    Ledger(location).close()  # which puts a SQLite file in WAL mode, for every contender alike
    run_sql(location, "CREATE TABLE refunds (id TEXT, cents INTEGER)")
    return location


def url_of(location):
    return location.replace("://", "+psycopg://") if "://" in location else f"sqlite:///{location}"


def on_driver(location, *, has_ledger):
    connection = psycopg.connect(location) if "://" in location else sqlite3.connect(location)
    insert = f"INSERT INTO refunds VALUES ({'%s' if '://' in location else '?'}, 40)"

    def refund(connection, order):
        connection.execute(insert, [order])
        return order

    effect = Ledger(location).transactional(key="refund:{order}")(refund)

    def run(count):
        for _ in range(count):
            if has_ledger:
                effect(connection, new_order())
            else:
                refund(connection, new_order())
                connection.commit()

    return run


def on_session(location):
    session = Session(sqlalchemy.create_engine(url_of(location)))

    @Ledger(location).transactional(key="refund:{order}")
    def refund(session, order):
        session.execute(INSERT, {"id": order})
        return order

    return lambda count: [refund(session, new_order()) for _ in range(count)]


def with_dbos(location):
    source = SQLAlchemyDatasource.create(url_of(location))

    @source.transaction
    def refund(order):
        source.sql_session().execute(INSERT, {"id": order})
        return order

    @DBOS.workflow()
    def refunds(count):
        for _ in range(count):
            refund(new_order())

    return refunds


def compare(title, new_location):
    DBOS.destroy(destroy_registry=True)
    DBOS(config={"name": "bench", "system_database_url": url_of(new_location()), "log_level": "ERROR"})
    contenders = {
        "one bare commit": (on_driver(with_table(new_location()), has_ledger=False), 500),
        "DBOS transaction": (with_dbos(with_table(new_location())), 100),
        "ledger, on the driver": (on_driver(with_table(new_location()), has_ledger=True), 500),
        "ledger, on a SQLAlchemy session": (on_session(with_table(new_location())), 200),
    }
    DBOS.launch()
    measured = rates(contenders)
    DBOS.destroy()
    print(title)
    for name, rate in measured.items():
        peer, bare = rate / measured["DBOS transaction"], rate / measured["one bare commit"]
        print(f"  {name:32} {rate:7,.0f}/s {peer:6.2f} x DBOS {bare:6.2f} x bare")


if __name__ == "__main__":
    with databases() as kinds:
        for kind, new_database in kinds.items():
            compare(kind, new_database)
