"""`indoubt study` beside `indoubt study --cold`, on each database, as whole commands."""

import tempfile

from measure import INDOUBT, databases, run_command

if __name__ == "__main__":
    with databases() as kinds, tempfile.TemporaryDirectory() as out:
        for name, words in (("SQLite", []), ("PostgreSQL", ["--db", kinds["PostgreSQL"]()])):
            tuned, cold = (run_command([INDOUBT, "study", "--out", out, *words, *more]) for more in ([], ["--cold"]))
            ratio = cold.seconds / tuned.seconds
            print(f"The study on {name}: {tuned.seconds:.1f} s, {tuned.megabytes:.0f} MB, {ratio:.1f} x --cold")
