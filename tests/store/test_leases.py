"""One writer at a time changes a feature in a bucket, whenever another is killed or stalls."""

import io
import random
import re
import threading
from urllib.parse import unquote

import pytest
from werkzeug import Request, Response

from reelqa import ReelqaError
from reelqa.store import lease, swap_in, write_feature
from reelqa.store.lease import Lease, LeaseLostError
from reelqa.store.verify import verify_store
from reelqa.util import object_storage
from reelqa.util.errors import LockHeldError
from reelqa.util.object_storage import ObjectPath, StorageAccessError
from tests.object_storage import download_directory, send_error, upload_directory
from tests.store.helpers import DENSE, generate_rows, publish, read_seeds, write_seeds


@pytest.fixture
def without_renewal(monkeypatch):
    """Every writer behaves as a stalled one: its lease expires while it is held."""
    monkeypatch.setenv("REELQA_LEASE_SECONDS", "0.05")
    monkeypatch.setattr(Lease, "renew_until", lambda *_: None)
    monkeypatch.setattr(lease, "_TIMESTAMP_RESOLUTION_SECONDS", 60)


def run_before_write(monkeypatch, predicate, action):
    """Call `action` once, just before the first conditional write that `predicate` selects."""
    original = ObjectPath.write_conditionally
    pending = [action]

    def write_conditionally(path, content, expected):
        if predicate(path, content) and pending:
            pending.pop()()
        return original(path, content, expected)

    monkeypatch.setattr(ObjectPath, "write_conditionally", write_conditionally)
    return pending


def is_part_table(path, content):
    return path.parent.name.startswith("part-") and b'"clip"' in content


def replace_feature(store, seeds):
    with write_feature(store, "frames", {"fps": 1}, replace=True) as writer:
        clips = {clip: generate_rows(seed) for clip, seed in seeds.items()}
        publish(writer.destination(DENSE, {}), clips)
        swap_in([writer])


def test_live_writer_keeps_its_lease(bucket, monkeypatch):
    monkeypatch.setenv("REELQA_LEASE_SECONDS", "3")
    with write_feature(bucket, "frames", {}) as writer:
        with pytest.raises(LockHeldError, match="frames"):
            write_seeds(bucket, {"b": 1})
        publish(writer.destination(DENSE, {}), {"a": generate_rows(0)})
    assert read_seeds(bucket) == {"a": 0}


@pytest.mark.usefixtures("without_renewal")
def test_expired_writer_cannot_publish_after_a_takeover(bucket):
    with write_feature(bucket, "frames", {}) as writer:
        destination = writer.destination(DENSE, {})
        write_seeds(bucket, {"a": 1})
        with pytest.raises(LeaseLostError, match=r"frames\.lease"):
            publish(destination, {"b": generate_rows(0)})
        writer.tidy = lambda: None
    assert read_seeds(bucket) == {"a": 1}


@pytest.mark.usefixtures("without_renewal")
def test_expired_writer_cannot_publish_without_a_takeover(bucket):
    with write_feature(bucket, "frames", {}) as writer:
        token = writer.destination(DENSE, {}).lease_token
        renewed_seconds = token.path.find_info().modified_seconds
        token.require_valid(renewed_seconds)
        with pytest.raises(LeaseLostError):
            token.require_valid(renewed_seconds + 100)


@pytest.mark.usefixtures("without_renewal")
@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (lambda path, content: is_part_table(path, content) and b'"b"' in content, {"a": 0}),
        (lambda path, content: b'"removing": ["' in content, {"a": 0, "b": 1}),
        (lambda path, content: path.parent.name == "index" and b'"b"' in content, {"a": 0, "b": 1}),
    ],
    ids=["publishing", "merging", "indexing"],
)
def test_takeover_fences_a_write_in_flight(predicate, expected, bucket, monkeypatch):
    snapshots = []

    def take_over():
        write_seeds(bucket, {"c": 2})
        snapshots.append((bucket / "frames").list_objects())

    run_before_write(monkeypatch, predicate, take_over)
    with pytest.raises(LeaseLostError):
        write_seeds(bucket, {"a": 0}, {"b": 1})
    assert snapshots == [(bucket / "frames").list_objects()]
    assert read_seeds(bucket) == {**expected, "c": 2}


def test_stalled_cleanup_spares_the_next_replacement(bucket, monkeypatch):
    write_seeds(bucket, {"a": 0})
    deleted_paths = []
    delete_object = ObjectPath.delete_object

    def record_deletion(path):
        deleted_paths.append(path)
        delete_object(path)

    monkeypatch.setattr(ObjectPath, "delete_object", record_deletion)
    replace_feature(bucket, {"a": 1})
    with write_feature(bucket, "frames", {"fps": 1}, replace=True) as writer:
        publish(writer.destination(DENSE, {}), {"a": generate_rows(2)})
        assert writer.directory.list_objects().keys().isdisjoint(deleted_paths)


def test_unpublished_part_is_invisible_in_a_copy(bucket, tmp_path, monkeypatch):
    write_seeds(bucket, {"a": 0})
    observed = []

    def read_store():
        copy = download_directory(bucket, tmp_path)
        observed.extend([read_seeds(bucket), read_seeds(copy), verify_store(copy)[0].is_valid])

    run_before_write(monkeypatch, is_part_table, read_store)
    write_seeds(bucket, {"b": 1})
    assert observed == [{"a": 0}, {"a": 0}, True]


@pytest.mark.usefixtures("without_renewal")
def test_kill_at_any_request_leaves_one_whole_feature(bucket, s3_server, tmp_path):
    """Each write of a replacement is replayed on a directory, which is then a copy of the store."""
    old, new = {"a": 0, "b": 1}, {"a": 2, "b": 3}
    store = upload_directory(write_seeds(tmp_path / "local", old), bucket / "store")
    objects = {f"/{bucket.bucket}/{path.key}": path.read_bytes() for path in store.list_objects()}
    states = record_states(s3_server, objects)
    replace_feature(store, new)
    s3_server.intercept = None

    observed = []
    for index, state in enumerate(states):
        copy = tmp_path / f"copy-{index}"
        for key, content in state.items():
            path = copy / key.split("/", 3)[3]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        observed.append(read_seeds(copy))
    assert observed == [old] * observed.count(old) + [new] * observed.count(new)
    assert observed[0] == old

    for index in random.Random(0).sample(range(observed.index(new), len(observed) - 3), 2):
        copy = tmp_path / f"copy-{index}"
        for location in (upload_directory(copy, bucket / f"resumed-{index}"), copy):
            with write_feature(location, "frames", {"fps": 1}):
                pass
            assert read_seeds(location) == new
            assert [result.is_valid for result in verify_store(location)] == [True]


def record_states(s3_server, objects):
    """Return a list that gains the bucket's content, by request path, after each write."""
    states = []
    lock = threading.Lock()

    def record_request(environ, start_response, call_moto):
        request = Request(environ)
        body = request.get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        with lock:
            response = Response.from_app(call_moto, environ, buffered=True)
            if response.status_code < 300 and request.method not in ("GET", "HEAD"):
                if source := request.headers.get("x-amz-copy-source"):
                    objects[request.path] = objects["/" + unquote(source)]
                elif request.method == "PUT":
                    objects[request.path] = body
                else:
                    for key in re.findall(r"<Key>(.*?)</Key>", body.decode()):
                        objects.pop(f"{request.path}/{key}", None)
                states.append(dict(objects))
        return response(environ, start_response)

    s3_server.intercept = record_request
    return states


@pytest.mark.parametrize("header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_server_that_ignores_a_precondition_is_refused(header, bucket, s3_server):
    def ignore_header(environ, start_response, call_moto):
        environ.pop(header, None)
        return call_moto(environ, start_response)

    s3_server.intercept = ignore_header
    with pytest.raises(StorageAccessError, match="conditional"):
        write_seeds(bucket, {"a": 0})
    assert not (bucket / "frames").exists()


def test_lost_responses_cost_nothing(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(object_storage, "_LIBRARY_RETRY_SECONDS", 0.05)
    rng = random.Random(0)

    def fail_after_acting(environ, start_response, call_moto):
        response = Response.from_app(call_moto, environ, buffered=True)
        if environ["REQUEST_METHOD"] != "GET" and rng.random() < 0.3:
            return send_error(start_response, 500, "InternalError")
        return response(environ, start_response)

    s3_server.intercept = fail_after_acting
    assert read_seeds(write_seeds(bucket, {"a": 0}, {"b": 1})) == {"a": 0, "b": 1}


def test_lease_cannot_name_a_directory_outside_its_store(tmp_path):
    store = write_seeds(tmp_path / "store", {"a": 0})
    (tmp_path / "other").mkdir()
    (store / "_work/frames.lease").write_text('{"removing": ["../other"]}')
    with pytest.raises(ReelqaError, match=r"frames\.lease"):
        write_seeds(store, {"b": 1})
    assert (tmp_path / "other").exists()
