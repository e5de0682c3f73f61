"""The secrets of `storage_options` reach the processes that work for this one, and nothing else."""

import copy
import io
import pickle
import traceback

import cloudpickle
import numpy as np
import pytest
import torch
import yaml

import spillcache
from tests.store.anywhere.loopback import serving
from tests.support import run_python

SECRET = "hunter2-signature"


@pytest.fixture
def secured(s3, bucket):
    """A cache that no request reaches without the secret, here a header."""
    bucket.options = s3.options | {"client_options": {"default_headers": {"X-Pass": SECRET}}}
    s3.intercept = lambda request: 403 * (request.headers.get("X-Pass") != SECRET)
    with bucket.SpillCache() as cache:
        cache.append({"x": np.arange(4)}, index=list("abcd"))
    return bucket


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_no_pickle_file_or_repr_has_them(s3, secured):
    view = secured.add_fields({"y": np.arange(4)})
    for value in view, view["x"] + 1, view.torch(), view.take([1]), copy.deepcopy(view):
        for dump in pickle.dumps, cloudpickle.dumps, saved_by_torch:
            assert SECRET.encode() not in dump(value)
        assert SECRET not in repr(value)
    assert SECRET not in yaml.dump({"data": view})  # as Lightning writes its hyperparameters
    assert pickle.loads(pickle.dumps(view))["y"][:].tolist() == [0, 1, 2, 3]
    s3.intercept, secured.options = lambda request: None, s3.options
    assert not any(SECRET.encode() in data for data in secured.files().values())


def test_another_process_is_told_that_a_pickle_lacks_them(secured):
    code = """
        import os, pickle, sys
        view = pickle.loads(bytes.fromhex(sys.argv[1]))  # its client takes the environment's made-up keys
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            del os.environ[name]
        try:
            view["x"][0]
        except PermissionError as error:
            print(error)
    """
    printed = run_python(code, pickle.dumps(secured.open()).hex())
    assert "pickled without the secrets" in printed


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loaders_workers_get_them(secured, start):
    loader = torch.utils.data.DataLoader(
        secured.open().torch()["x"], 2, num_workers=1, multiprocessing_context=start
    )
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("status", ["403 Forbidden", "404 Not Found", "500 Internal Server Error"])
def test_no_message_has_a_signature_from_the_url_or_a_secret_that_the_server_echoes(status):
    def answer(environ, start_response):
        start_response(status, [])
        return [environ.get("HTTP_X_AMZ_SECURITY_TOKEN", "").encode()]

    with serving(answer) as endpoint:
        shared = {"endpoint": endpoint, "retry_config": {"max_retries": 0}}
        places = {
            "az://bucket/x": {"account_name": "test", "sas_key": f"sv=2024&sig={SECRET}%2B+"},
            "s3://bucket/x": {"access_key_id": "made-up", "secret_access_key": "made-up", "token": SECRET},
        }
        for url, options in places.items():
            with pytest.raises(OSError, match="bucket") as caught:
                spillcache.SpillCache(url, storage_options=shared | options).close()
            assert SECRET not in "".join(traceback.format_exception(caught.value))
