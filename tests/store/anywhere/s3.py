"""An S3 server on loopback, behind a layer that records requests and can make them fail.

It is moto, or with `SPILLCACHE_TEST_S3=seaweedfs` a real one.
"""

import contextlib
import dataclasses
import http.client
import io
import os
import threading

import boto3
from moto.server import create_backend_app
from werkzeug.wrappers import Request, Response

from tests.store.anywhere import seaweedfs
from tests.store.anywhere.loopback import serving

REAL = os.environ.get("SPILLCACHE_TEST_S3") == "seaweedfs"


@dataclasses.dataclass
class Exchange:
    method: str
    path: str
    nbytes: int


class Server:
    """`intercept` sees each request first, and may return an HTTP status to answer with."""

    def __init__(self):
        self.exchanges = []
        self.intercept = lambda request: None
        self._moto = create_backend_app("s3")
        # S3 checks a put's condition and stores it in one step; moto does not.
        self._atomic = threading.Lock()

    def carry_out(self, request):
        if self._real:
            return self._forward(request)
        with self._atomic:
            environ = request.environ | {"wsgi.input": io.BytesIO(request.get_data())}
            return Response.from_app(self._moto, environ, buffered=True)

    def _forward(self, request):
        """The `Host` header stays, since it is signed."""
        with contextlib.closing(http.client.HTTPConnection(self._real.removeprefix("http://"))) as link:
            link.request(
                request.method, request.environ["RAW_URI"], request.get_data(), dict(request.headers)
            )
            reply = link.getresponse()
            own = ("transfer-encoding", "connection", "date", "server")
            headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in own]
            return Response([reply.read()], reply.status, headers)

    def _answer(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        if status := self.intercept(request):
            response = Response(f"<Error><Code>Injected{status}</Code></Error>", status)
        else:
            response = self.carry_out(request)
        self.exchanges.append(Exchange(request.method, request.path, len(response.get_data())))
        return response(environ, start_response)

    @contextlib.contextmanager
    def before(self, real):
        """Pass requests on to the server at this endpoint, or with `None` to moto."""
        with serving(self._answer) as endpoint:
            self._real, self.direct, self.options = real, real or endpoint, seaweedfs.options_for(endpoint)
            yield self

    @contextlib.contextmanager
    def running(self):
        """It then has the bucket `lab`, and `options` that lead to it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.before(stack.enter_context(seaweedfs.running()) if REAL else None))
            keys = {"aws_access_key_id": seaweedfs.KEY, "aws_secret_access_key": seaweedfs.KEY}
            self.client = boto3.client("s3", "us-east-1", endpoint_url=self.direct, **keys)
            stack.callback(self.client.close)
            if not REAL:
                self.client.create_bucket(Bucket=seaweedfs.BUCKET)
            yield self
