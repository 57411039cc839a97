"""`Repository` with the real hub client, against a mock hub on the loopback interface."""

import http.server
import threading

import pytest
from huggingface_hub import constants

from reelqa import ReelqaError
from reelqa.features.hub import Repository

TEMPLATE = "chat_template.jinja"
NOT_FOUND = (404, "EntryNotFound")


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        file_name = self.path.rpartition("/")[2]
        status, error_code = self.server.errors.get(file_name, (200, ""))
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("X-Error-Code", error_code)
        self.send_header("ETag", f'"{file_name.encode().hex()}"')
        self.send_header("Content-Length", "2")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_errors(tmp_path, monkeypatch):
    """The (status, error code) that the mock hub returns for a file name. Others get 200."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.errors = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's retry backoff
        yield server.errors
        server.shutdown()


@pytest.fixture
def repository(hub_errors):
    repository = Repository("lab/model", "--weights")
    repository.load_config()
    return repository


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_failed_request_for_an_optional_file_raises(status, repository, hub_errors):
    hub_errors[TEMPLATE] = (status, "")
    with pytest.raises(ReelqaError, match=f"{TEMPLATE}.*{status}"):
        repository.find_file(TEMPLATE)


def test_a_missing_file_stays_missing_while_the_hub_is_down(repository, hub_errors):
    hub_errors[TEMPLATE] = NOT_FOUND
    assert repository.find_file(TEMPLATE) is None
    hub_errors[TEMPLATE] = (503, "")
    assert repository.find_file(TEMPLATE) is None


def test_a_mirrors_plain_404_is_a_missing_file(repository, hub_errors):
    hub_errors[TEMPLATE] = (404, "")
    assert repository.find_file(TEMPLATE) is None


def test_offline_mode_takes_the_cache_as_complete(repository, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert repository.find_file(TEMPLATE) is None


@pytest.mark.parametrize("error", [(401, "GatedRepo"), (403, "GatedRepo"), (401, "RepoNotFound")])
def test_a_restricted_model_names_the_login_command(error, hub_errors):
    hub_errors["config.json"] = error
    with pytest.raises(ReelqaError, match="hf auth login"):
        Repository("lab/model", "--weights").load_config()
