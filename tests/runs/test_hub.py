"""hf:// URLs, through the real client and a local mock of the Hub."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants
from support import ROOT, command

from brats_jax.errors import UserError
from brats_jax.inference.ensemble import Ensemble
from brats_jax.runs.buckets import get_local_path
from brats_jax.runs.workdirs import open_workdir

EXPORT = (ROOT / "tests/fixtures/format2/export.zip").read_bytes()
URL, URL_PATH = "hf://lab/tumours/model.zip", "/lab/tumours/resolve/main/model.zip"


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path)
        digest = hashlib.sha1(content or b"").hexdigest()
        self.send_response(200 if content else 404)
        if content:
            self.send_header("X-Repo-Commit", digest)
            self.send_header("ETag", f'"{digest}"')
        else:
            is_known = self.path.startswith("/lab/tumours/")
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        if content := self.do_HEAD():
            self.server.downloads.append(self.path)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.downloads = {URL_PATH: EXPORT}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BRATS_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_again_only_if_it_has_changed(hub):
    assert get_local_path(URL).read_bytes() == get_local_path(Path(URL)).read_bytes() == EXPORT
    assert hub.downloads == [URL_PATH]
    hub.files[URL_PATH] = b"newer"
    assert get_local_path(URL).read_bytes() == b"newer"


def test_the_cached_copy_is_used_offline(monkeypatch):
    path = get_local_path(URL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get_local_path(URL) == path


def test_a_revision_and_a_subdirectory_select_the_file(hub):
    hub.files["/lab/tumours/resolve/v1.0/glioma/model.zip"] = b"older"
    assert get_local_path("hf://lab/tumours@v1.0/glioma/model.zip").read_bytes() == b"older"


def test_commands_take_the_url_as_a_run(tmp_path):
    assert command("export", f"--run={URL}", f"--output={tmp_path / 'copy.zip'}") == 0
    assert Ensemble([URL]).schema == Ensemble([tmp_path / "copy.zip"]).schema
    assert Ensemble([URL]).names[0].startswith("model.zip")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://lab/tumours", "must be hf://OWNER/REPO"),
        ("hf://lab/model.zip", "must be hf://OWNER/REPO"),
        ("hf://lab/tumours/weights.pt", "must be hf://OWNER/REPO"),
        ("hf://lab/tumours/../model.zip", "must be hf://OWNER/REPO"),
        ("hf://lab/tumours/other.zip", "other.zip from lab/tumours@main: Entry Not Found"),
        ("hf://lab/other/model.zip", "from lab/other@main: Repository Not Found"),
    ],
)
def test_a_wrong_url_is_reported(url, message):
    with pytest.raises(UserError, match=message):
        get_local_path(url)


def test_a_workdir_cannot_be_on_the_hub():
    with pytest.raises(UserError, match="--workdir cannot be a URL"), open_workdir(URL):
        pass
