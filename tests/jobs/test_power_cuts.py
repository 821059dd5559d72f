"""What a job publishes is on the disk first, and what it had not synced is not trusted."""

import os
import sys
from pathlib import Path

import pytest

import lknn
from lknn.pipeline import answering
from lknn.store.versions import IndexWriter, open_index
from tests.samples import clustered

ROWS = clustered(300, 4, 0)[0]


class Disk:
    """Records what each sync saved: a file's content, or a folder's names and their files."""

    def __init__(self, monkeypatch):
        self.files, self.names, fsync = set(), set(), os.fsync

        def recording(descriptor):
            self.files.add(inode := os.fstat(descriptor).st_ino)
            if os.path.isdir(descriptor):
                self.names |= {(inode, e.name, e.inode()) for e in os.scandir(descriptor)}
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", recording)

    def unsaved(self, location, top):
        """What a power cut could now take from a file or a folder, or from the way to it."""
        path = Path(location)
        way = [step for step in path.parents if top in step.parents]
        return [
            step
            for step in (*way, path, *path.rglob("*"))
            if (step.parent.stat().st_ino, step.name, step.stat().st_ino) not in self.names
            or (step.is_file() and step.stat().st_ino not in self.files)
        ]


def test_a_version_is_on_the_disk_before_the_pointer_names_it(jobs, monkeypatch):
    disk, replace, checked = Disk(monkeypatch), os.replace, []
    index = jobs.folder / "new" / "index"

    def checking(draft, location):
        replace(draft, location)
        if str(location).endswith("lknn-index.json") and (index / "versions").exists():
            manifest = open_index(str(index))
            needed = [*manifest.parts, index / "versions" / f"{manifest.version}.json"]
            checked.append([disk.unsaved(part, jobs.folder) for part in needed])

    monkeypatch.setattr(os, "replace", checking)
    lknn.build(jobs.file(ROWS), index, partition_rows=100)
    assert len(checked[0]) > 4
    assert not any(checked[0])
    assert not disk.unsaved(index / "lknn-index.json", jobs.folder)


@pytest.mark.parametrize("form", ["csv", "zarr"])
def test_results_are_on_the_disk_when_the_job_ends(jobs, monkeypatch, form):
    index, out = jobs.build(ROWS), jobs.folder / "new" / "out"
    (nested := jobs.folder / "in" / "day").mkdir(parents=True)
    jobs.file(ROWS).rename(nested / "a.npy")
    disk = Disk(monkeypatch)
    lknn.neighbors(index, nested.parent, out, format=form)
    for name in (f"day/a.{form}", "report.json", ".lknn/written.json"):
        assert not disk.unsaved(out / name, jobs.folder)


def interrupted(monkeypatch, owner, name, job):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(owner, name, lambda *_: sys.exit())
        job()


def test_a_resumed_build_does_not_publish_a_part_that_was_lost(jobs, monkeypatch):
    file, index = jobs.file(ROWS), jobs.path()
    interrupted(monkeypatch, IndexWriter, "publish", lambda: lknn.build(file, index))
    next(index.glob("parts/trees/*/values/c/0/0")).write_bytes(b"")
    with pytest.raises(lknn.DamagedStoreError, match="Run again"):
        lknn.build(file, index)
    lknn.build(file, index)
    lknn.verify(index)


def test_a_resumed_search_gets_over_answers_that_were_lost(jobs, monkeypatch):
    places = jobs.build(ROWS), jobs.file(ROWS), jobs.path()
    interrupted(monkeypatch, answering, "write", lambda: lknn.neighbors(*places))
    next(places[2].rglob("*.arrow")).write_bytes(b"")
    with pytest.raises(lknn.DamagedStoreError, match="Run the job again"):
        lknn.neighbors(*places)
    assert len(lknn.neighbors(*places).to_pandas()) == len(ROWS)
