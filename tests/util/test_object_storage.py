"""URLs are parsed, listed, retried and reported without their credentials or endpoint."""

from pathlib import Path

import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.util.object_storage import StorageAccessError, parse_location
from tests.object_storage import ACCESS_KEY, SECRET_KEY, send_error


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("convert", [str, Path])
def test_url_keeps_its_spelling(scheme, convert):
    assert str(parse_location(convert(f"{scheme}://b/a #%41//c/"))) == f"{scheme}://b/a #%41/c"


@pytest.mark.parametrize("url", ["s3://key:secret@b/x", "s3://b/x?Signature=secret", "s3://"])
def test_invalid_url_is_refused_without_being_quoted(url, capsys):
    assert main(["info", url]) == 2
    message = capsys.readouterr().err
    assert "s3://BUCKET" in message
    assert "secret" not in message


def test_parent_component_is_refused():
    with pytest.raises(ReelqaError, match=r"a/\.\./c"):
        parse_location("s3://b/a/../c")


def test_listing_reads_every_page(bucket, s3_server):
    def limit_page_size(environ, start_response, call_moto):
        if "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += "&max-keys=2"
        return call_moto(environ, start_response)

    paths = [bucket / f"clips/{name}" for name in ("a", "b", "c", "d/1", "e/1")]
    for path in [*paths, bucket / "clips-old/a"]:
        path.write_bytes(b"x")
    s3_server.intercept = limit_page_size
    assert list((bucket / "clips").list_objects()) == paths
    assert [path.name for path in (bucket / "clips").iterdir()] == list("abcde")
    assert sum("continuation-token" in request.query for request in s3_server.requests) >= 4


@pytest.mark.parametrize("status", [429, 500, 503])
def test_throttled_request_is_retried(status, bucket, s3_server):
    def fail_twice(environ, start_response, call_moto):
        if len(s3_server.requests) <= 2:
            return send_error(start_response, status, "SlowDown")
        return call_moto(environ, start_response)

    s3_server.intercept = fail_twice
    (bucket / "a").write_bytes(b"content")
    assert (bucket / "a").read_bytes() == b"content"


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_missing_bucket_is_named(scheme, s3_server):
    s3_server.intercept = lambda _, respond, __: send_error(respond, 404, "NoSuchBucket")
    with pytest.raises(StorageAccessError, match=f"{scheme}://absent "):
        open_store(f"{scheme}://absent/store")


@pytest.mark.parametrize(
    ("status", "code", "expected_exit_status"),
    [(403, "InvalidAccessKeyId", 2), (400, "ExpiredToken", 2), (503, "SlowDown", 1)],
)
def test_error_names_its_code_but_no_secret(
    status, code, expected_exit_status, bucket, s3_server, monkeypatch, capsys
):
    monkeypatch.setenv("REELQA_RETRY_SECONDS", "0.05")
    s3_server.intercept = lambda _, respond, __: send_error(respond, status, code)
    assert main(["info", str(bucket), "--debug"]) == expected_exit_status
    message = capsys.readouterr().err
    assert code in message
    assert not [text for text in (ACCESS_KEY, SECRET_KEY, "127.0.0.1") if text in message]


def test_absent_credentials_are_named(bucket, s3_server, monkeypatch):
    """The search for an instance's credentials goes to the test's server, which is down."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("REELQA_RETRY_SECONDS", "0.05")
    s3_server.intercept = lambda _, respond, __: send_error(respond, 503, "Unavailable")
    with pytest.raises(ReelqaError, match="AWS_ACCESS_KEY_ID"):
        open_store(bucket)


def test_import_resumes_after_an_outage(bucket, s3_server, tmp_path, monkeypatch):
    def fail_from_first_shard(environ, start_response, call_moto):
        if any("/values/" in request.path for request in s3_server.requests):
            return send_error(start_response, 503, "ServiceUnavailable")
        return call_moto(environ, start_response)

    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    command = ["import", str(tmp_path), "--layout", "npy", "--store", str(bucket)]
    monkeypatch.setenv("REELQA_RETRY_SECONDS", "0.05")
    monkeypatch.setenv("REELQA_LEASE_SECONDS", "1")
    s3_server.intercept = fail_from_first_shard
    assert main(command) == 1
    s3_server.intercept = None
    assert main(command) == 0
    assert open_store(bucket).read("frames", "a").tolist() == [[1] * 3] * 2
