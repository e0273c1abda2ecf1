"""Runs in a bucket, against a local server."""

import itertools
import shutil
import signal
import threading
from pathlib import Path

import pytest
from bucket_server import BucketServer
from support import STORED_RUN, TINY_SLICES, command

from brats_jax import api
from brats_jax.runs import buckets, checkpoints, leases, workdirs
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.storage import get_cache_directory
from brats_jax.train.validation import validate

URL = "gs://runs/a/run"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """With this variable, the client seeks no credentials and speaks to nothing else."""
    with BucketServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def create_files(step, writer="first"):
    """Returns a run's files. Each checkpoint's info.json sorts before one of its arrays."""
    directories = f"checkpoints/{step}", f"best/{step}"
    files = [
        f"{directory}/{name}" for directory in directories for name in ("a/a", "info.json", "z")
    ]
    return dict.fromkeys(["config.json", "metrics.jsonl", *files], f"{writer} {step}")


def upload_files(workdir, files):
    shutil.rmtree(workdir.directory, ignore_errors=True)
    for name, text in files.items():
        (workdir.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (workdir.directory / name).write_text(text)
    workdir.upload_changes()


def read_files(directory):
    return {
        str(f.relative_to(directory)): f.read_text() for f in directory.rglob("*") if f.is_file()
    }


@pytest.mark.slow
def test_a_run_trains_resumes_and_predicts_in_a_bucket(
    server, phantoms, tmp_path, monkeypatch, capsys
):
    def validate_after_signal(*arguments, **options):
        assert "a/run/checkpoints/40/info.json" in server.objects
        signal.raise_signal(signal.SIGTERM)
        return validate(*arguments, **options)

    monkeypatch.chdir(tmp_path)
    arguments = "train", *TINY_SLICES, f"--data={phantoms}", f"--workdir={URL}/"
    with monkeypatch.context() as patch:
        patch.setattr("brats_jax.train.recorder.validate", validate_after_signal)
        assert command(*arguments) == 75
    assert command(*arguments) == 0
    assert command(*arguments, "--config.seed=5") == 2
    printed = capsys.readouterr()
    assert "Resuming from step 40" in printed.out
    assert f"predict --run={URL} " in printed.out
    assert f"--config={URL}/config.json" in printed.err
    assert not list(tmp_path.iterdir())

    for name, content in server.get_contents().items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    run = tmp_path / "a/run"
    assert [line["step"] for line in read_metrics(run)] == [*range(1, 81)]
    assert sorted(directory.name for directory in run.glob("checkpoints/*")) == ["60", "80"]
    assert (run / "report.html").exists()
    assert not (run / leases.LOCK_NAME).exists()
    assert (
        checkpoints.load_best(buckets.get_local_path(URL)).info == checkpoints.load_best(run).info
    )
    assert api.load(URL).names == ["run"]


def test_an_exported_file_is_read_from_a_bucket(server):
    exported = STORED_RUN.with_name("export1.zip")
    server.put_object("model.zip", exported.read_bytes())
    assert api.load("gs://runs/model.zip").members[0].record == api.load(exported).members[0].record


def test_an_upload_may_end_at_any_write(server):
    with workdirs.open_workdir(URL) as workdir:
        upload_files(workdir, create_files(1))
    snapshots = []
    with workdirs.open_workdir(URL) as workdir:
        server.before_write = lambda _: snapshots.append(server.objects.copy())
        upload_files(workdir, create_files(2))
        server.before_write = lambda _: None
    assert len(snapshots) == 8 + 6
    for objects in snapshots:
        server.objects = {name: o for name, o in objects.items() if not name.endswith(".lock")}
        with workdirs.open_workdir(URL) as workdir:
            found = read_files(workdir.directory)
        for kind in ("checkpoints", "best"):
            names = {name for name in found if name.startswith(kind)}
            one, two = ({name for name in create_files(n) if name.startswith(kind)} for n in (1, 2))
            assert names in (one, two, one | two)
        assert "checkpoints/2/z" not in found or found["metrics.jsonl"] == "first 2"


@pytest.mark.parametrize("lists_checksums", [True, False])
def test_only_changed_files_are_uploaded(lists_checksums, server):
    server.lists_checksums, written = lists_checksums, []
    server.before_write = written.append
    files = create_files(1)
    for changes in ({}, {"metrics.jsonl": "first 9"}):  # The second session is a restart.
        with workdirs.open_workdir(URL) as workdir:
            upload_files(workdir, files)
            upload_files(workdir, files | changes)
    names = [name.removeprefix("a/run/") for name in written if not name.endswith(".lock")]
    assert sorted(names) == sorted([*files, "metrics.jsonl"])


def test_an_active_lease_refuses_another_process(monkeypatch):
    monkeypatch.setattr(leases, "TIMEOUT_SECONDS", 2)
    with (
        workdirs.open_workdir(URL),
        pytest.raises(api.UserError, match="Another process is training"),
    ):
        workdirs.open_workdir(URL).__enter__()


def test_only_one_of_two_concurrent_processes_gets_the_lease(server, monkeypatch):
    monkeypatch.setattr(leases, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(leases.time, "sleep", lambda _: server.put_object("a/run/.lock", b""))
    server.before_write = lambda name: server.put_object(name, b"") and None
    with pytest.raises(api.UserError, match="Another process is training"):
        workdirs.open_workdir(URL).__enter__()


@pytest.mark.parametrize("stall_index", [0, 2, 4, 7, 8, 13])
def test_a_holder_that_stalls_is_replaced_and_can_undo_nothing(stall_index, server, monkeypatch):
    """One of its writes is still on its way when its successor has saved."""
    monkeypatch.setattr(leases, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(leases.Lease, "_renew_periodically", lambda _: None)
    writes, successor_files = itertools.count(), create_files(2, "second")

    def stall_write(_):
        if next(writes) == stall_index:
            with workdirs.open_workdir(URL) as successor:
                upload_files(successor, successor_files)

    with workdirs.open_workdir(URL) as workdir:
        upload_files(workdir, create_files(1))
        server.before_write = stall_write
        with pytest.raises(api.UserError, match="taken over"):
            upload_files(workdir, create_files(2))
    assert server.get_contents() == {
        f"a/run/{name}": text.encode() for name, text in successor_files.items()
    }


def test_other_objects_are_left_alone(server):
    others = {"a/run/notes.txt": b"1", "a/run2/best/1/z": b"2", "a/run/best/../../../z": b"3"}
    for name, content in others.items():
        server.put_object(name, content)
    with workdirs.open_workdir(URL) as workdir:
        assert not read_files(workdir.directory.parent)
        upload_files(workdir, create_files(1))
    assert others.items() <= server.get_contents().items()
    with pytest.raises(api.UserError, match="something else"):
        workdirs.open_workdir("gs://runs/a/run2").__enter__()


@pytest.mark.parametrize(
    ("url", "message"),
    [("gs://", "gs://BUCKET"), ("gs://other/run", "Could not use"), (URL, "holds no run")],
)
def test_mistakes_in_a_url_are_explained(url, message):
    with pytest.raises(api.UserError, match=message):
        api.load(url)


def test_a_refused_upload_stops_the_run(server):
    with workdirs.open_workdir(URL) as workdir:
        server.before_write = lambda _: 403
        with pytest.raises(api.UserError, match=f"Could not use {URL}"):
            upload_files(workdir, create_files(1))


@pytest.mark.parametrize(
    "arguments",
    [
        "train --config=omnet --workdir=s3://runs/a",
        "train --config=omnet --data=gs://runs/data",
        "study --config=recipe --workdir gs://runs/a",
        "crossval --config=omnet --workdir=gs://runs/a",
        "predict --run=run --run=https://localhost/model.zip --data=data --output=out",
        "predict --run=run --data=data --output=gs://runs/out",
        "export --run=run --output=gs://runs/model.zip",
        "compare one GS://runs/two --output=out",
        "prepare --data=data --output=gs://runs/out",
        "check",
    ],
)
def test_any_other_url_is_refused(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRATS_DATA", "gs://runs/data" if arguments == "check" else "")
    assert command(*arguments.split()) == 2
    assert "cannot be a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_api_and_the_cache_refuse_urls(monkeypatch):
    monkeypatch.setenv("BRATS_CACHE", "gs://runs/cache")
    for call in (get_cache_directory, lambda: api.load("s3://a/b"), lambda: api.segment(None, URL)):
        with pytest.raises(api.UserError, match="cannot be a URL"):
            call()
