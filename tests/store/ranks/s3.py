"""moto's S3 server on loopback, behind a layer that records requests and can make them fail."""

import contextlib
import dataclasses
import threading

import boto3
from moto.server import create_backend_app
from werkzeug.wrappers import Request, Response

from tests.store.ranks.loopback import serving


@dataclasses.dataclass
class Exchange:
    method: str
    path: str
    nbytes: int


class Server:
    def __init__(self):
        self.exchanges = []
        self.intercept = lambda request: None  # may return an HTTP status to answer with
        self._moto = create_backend_app("s3")
        self._atomic = (
            threading.Lock()
        )  # S3 checks a put's condition and stores it in one step; moto does not

    def _answer(self, environ, start_response):
        request = Request(environ)
        if status := self.intercept(request):
            request.get_data()
            response = Response(f"<Error><Code>Injected{status}</Code></Error>", status)
        else:
            with self._atomic:
                response = Response.from_app(self._moto, environ, buffered=True)
        self.exchanges.append(Exchange(request.method, request.path, len(response.get_data())))
        return response(environ, start_response)

    @contextlib.contextmanager
    def running(self):
        # Explicit credentials and endpoint keep every client from looking for another host.
        with serving(self._answer) as endpoint:
            self.options = {
                "endpoint": endpoint,
                "access_key_id": "test",
                "secret_access_key": "test",
                "region": "us-east-1",
                "client_options": {"allow_http": True},
            }
            keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
            self.client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
            with contextlib.closing(self.client):
                yield self
