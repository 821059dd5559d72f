"""An index is changed at random, and must answer as a fresh build and as brute force do."""

import contextlib
import itertools
import operator
import os
import random

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn import paths
from tests import oracle

OPTIONS = {"id": "key", "label": "y", "carry": "shop,year", "scale": "none", "k": 3}
STEPS = int(os.environ.get("LKNN_LIVING_STEPS", 14))
ORDERS = {"<": operator.lt, ">=": operator.ge}


class Killed(BaseException):
    pass


class Model:
    """Holds the training files as frames, and knows what an index of them must answer."""

    def __init__(self, folder, seed, width, colours):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.folder, self.width, self.colours = folder, width, colours
        self.files, self.excluded, self.latest = {}, set(), True
        self.keys, self.features = itertools.count(), [f"x{n}" for n in range(width)]
        (folder / "rows").mkdir()
        self.write("m", self.rows(300))
        self.write("n", self.rows(60))
        self.exclude()

    def rows(self, count, reuse=0):
        """Whole numbers make many rows tie, so that their order is tested too."""
        table = pd.DataFrame(
            self.numbers.integers(0, 6, (count, self.width)), columns=self.features
        )
        known = [key for frame in self.files.values() for key in frame["key"]]
        keys = self.rng.choices(known, k=min(reuse, count)) if reuse else []
        table["key"] = keys + [f"k{next(self.keys)}" for _ in range(count - len(keys))]
        table["y"] = self.rng.choices(["a", "b", f"c{self.rng.randrange(4)}"], k=count)
        table["shop"] = self.rng.choices(
            ["big", "mid", "s1", "s2", None], [12, 5, 1, 1, 1], k=count
        )
        table["year"] = self.rng.choices(range(2000, 2020), k=count)
        if self.colours:
            rare = f"rare{self.rng.randrange(3)}" if self.rng.random() < 0.3 else "red"
            table["colour"] = self.rng.choices(["red", "blue", rare], k=count)
        return table

    def write(self, name, table):
        self.files[name] = table
        table.to_csv(self.folder / "rows" / f"{name}.csv", index=False)

    def add(self):
        name = f"{self.rng.choice('az')}{self.rng.randrange(100, 1000)}"
        self.write(name, self.rows(self.rng.randint(1, 25), self.rng.choice([0, 3])))

    def change(self):
        name = self.rng.choice(sorted(self.files.keys() - {"m"}))
        kept = self.files[name].sample(frac=0.7, random_state=0)
        self.write(name, pd.concat([self.rows(4, 2), kept]))

    def remove(self):
        if len(self.files) > 2:
            del self.files[name := self.rng.choice(sorted(self.files.keys() - {"m"}))]
            (self.folder / "rows" / f"{name}.csv").unlink()

    def exclude(self):
        known = [key for frame in self.files.values() for key in frame["key"]]
        self.excluded = {key for key in sorted(self.excluded) if self.rng.random() < 0.8}
        self.excluded |= set(self.rng.sample(known, 6))
        pd.DataFrame({"key": sorted(self.excluded)}).to_csv(self.folder / "gone.csv", index=False)

    def switch_latest(self):
        self.latest = not self.latest

    def build(self, index, **options):
        changes = {"latest": self.latest, "exclude": self.folder / "gone.csv"}
        return lknn.build(self.folder / "rows", index, **OPTIONS, **changes, **options)

    def live(self):
        table = pd.concat([self.files[name] for name in sorted(self.files)], ignore_index=True)
        table = table[~table["key"].isin(self.excluded)]
        return table.drop_duplicates("key", keep="last") if self.latest else table

    def filter(self):
        where = [
            f"year{self.rng.choice(list(ORDERS))}{self.rng.randint(2000, 2020)}",
            f"shop{self.rng.choice(['=', '!='])}{self.rng.choice(['big', 's1', 's1,mid'])}",
            "y=a",
        ]
        compared = self.rng.sample(["shop", "y", "year"], self.rng.choice([0, 1, 1, 2]))
        cut = self.rng.randint(0, len(compared))
        where = self.rng.sample(where, self.rng.choice([0, 0, 1, 2]))
        return {"where": where, "same": compared[:cut], "different": compared[cut:]}

    def expected(self, queries, k, wanted, radius):
        """List (query, neighbour, distance) by brute force. No queries means a self-join."""
        rows = self.live()
        asked = rows if queries is None else queries

        def vectors(table):
            colours = [table["colour"] == c for c in set(rows["colour"])] if self.colours else []
            return np.column_stack([table[self.features], *colours])

        every = oracle.distances(vectors(rows), vectors(asked))
        eligible = every <= (np.inf if radius is None else radius)
        for condition in wanted["where"]:
            sign = next(sign for sign in (">=", "!=", "<", "=") if sign in condition)
            name, value = condition.split(sign)
            if sign in ORDERS:
                eligible &= ORDERS[sign](rows[name], int(value)).to_numpy()
            else:
                listed = rows[name].isin(value.split(","))
                eligible &= (rows[name].notna() & (listed == (sign == "="))).to_numpy()
        for name in (*wanted["same"], *wanted["different"]):
            equal = asked[name].to_numpy()[:, None] == rows[name].to_numpy()
            eligible &= equal == (name in wanted["same"])
            eligible &= asked[name].notna().to_numpy()[:, None] & rows[name].notna().to_numpy()
        if queries is None:
            np.fill_diagonal(eligible, False)
        lines = []
        for query, own, allowed in zip(asked.index, every, eligible, strict=True):
            nearest = np.flatnonzero(allowed)[np.argsort(own[allowed], kind="stable")[:k]]
            lines += [(query, rows.index[at], own[at]) for at in nearest] or [(query, -1, -1)]
        return np.array(lines, float)


@contextlib.contextmanager
def killed_after(writes, monkeypatch):
    """Stop a job dead at one of its writes. No later one lands, as none would after a kill."""
    write_json, count = paths.write_json, itertools.count()

    def write(*arguments, **keywords):
        if next(count) >= writes:
            raise Killed
        write_json(*arguments, **keywords)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(paths, "write_json", write)
        yield


def lines_of(report):
    table = report.to_pandas()
    return table[["row", "neighbor", "distance"]].astype(float).fillna(-1).to_numpy()


@pytest.mark.parametrize(
    ("seed", "width", "colours", "shape"),
    [
        (0, 2, False, {"engine": "kdtree"}),
        (1, 20, False, {"engine": "learned", "train_steps": 20, "partition_rows": 130}),
        (2, 4, True, {"partition_rows": 100}),
    ],
)
def test_any_changes_give_the_answers_of_a_fresh_build(
    tmp_path, monkeypatch, seed, width, colours, shape
):
    model, index, kinds = Model(tmp_path, seed, width, colours), tmp_path / "index", set()
    rng, outs = model.rng, (tmp_path / f"out{n}" for n in itertools.count())
    model.build(index, **shape)
    for _ in range(STEPS):
        changes = [model.add, model.add, model.change, model.remove, model.exclude]
        for change in rng.choices(
            [*changes, model.switch_latest], [3] * 5 + [1], k=rng.randint(1, 2)
        ):
            change()
        if rng.random() < 0.4:
            with killed_after(rng.randrange(40), monkeypatch):
                model.build(index, **shape)
            lknn.verify(index)
        built = model.build(index, **shape)
        kinds.add(built["change"]["kind"])
        if rng.random() < 0.2:
            with killed_after(rng.randrange(40), monkeypatch):
                lknn.compact(index)
            assert lknn.compact(index)["deleted"] == 0
        fresh = model.build(fresh_index := next(outs), engine="scan")
        for key in ("rows", "classes", "files", "excluded", "superseded", "repeated_ids"):
            assert built[key] == fresh[key], key
        assert built["rows"] == len(model.live())

        queries = model.rows(30)
        queries.to_csv(file := tmp_path / "queries.csv", index=False)
        engines = ["scan", "kdtree"] + ["learned"] * (shape.get("engine") == "learned")
        for engine in engines:
            is_join, radius = rng.random() < 0.25, rng.choice([None, None, width**0.5 * 1.5])
            wanted, k = model.filter(), rng.choice([1, 3, 60])
            asked = {"k": k, "radius": radius, "engine": engine, "recall": 1, **wanted}
            found = lknn.neighbors(index, None if is_join else file, next(outs), **asked)
            expected = model.expected(None if is_join else queries, k, wanted, radius)
            np.testing.assert_allclose(lines_of(found), expected, 1e-12, err_msg=str(asked))
        asked = {"proba": True, "recall": 1, **model.filter()}
        results = [
            lknn.predict(i, file, next(outs), **asked).to_pandas() for i in (index, fresh_index)
        ]
        pd.testing.assert_frame_equal(*results)
    assert "update" in kinds and len(kinds) > 1
