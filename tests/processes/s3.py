"""A moto server on loopback, behind a proxy that can be told to fail."""

import contextlib
import http.client
import io
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import s3fs
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from lknn.s3 import S3

SECRET = "not-a-real-secret-key"


def put(fs, key, values):
    np.save(content := io.BytesIO(), values)
    fs.pipe_file(key, content.getvalue())


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` says what becomes of a request: None, or one of these.

    "error": it is answered with status 500. "cut": the connection closes before it reaches S3.
    "lost reply": it reaches S3, and then the connection closes.
    """

    request_queue_size = 128

    def __init__(self, host, upstream):
        super().__init__((host, 0), Forwarder)
        self.upstream, self.forwarded = upstream, []
        self.fault = lambda method, path: None

    @contextlib.contextmanager
    def failing(self, fault):
        healthy, self.fault = self.fault, fault if callable(fault) else lambda *_: fault
        try:
            yield
        finally:
            self.fault = healthy

    def writes_since(self, count):
        return [request for request in self.forwarded[count:] if request[0] not in ("GET", "HEAD")]

    def handle_error(self, request, address):
        """A job that is killed leaves its connections broken."""


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault, self.close_connection = self.server.fault(self.command, self.path), True
        if fault == "error":
            self.send_error(500)
        if fault in ("error", "cut"):
            return
        self.server.forwarded.append((self.command, self.path))
        del self.headers["Expect"]
        with contextlib.closing(http.client.HTTPConnection(*self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            content = (reply := upstream.getresponse()).read()
        if fault != "lost reply":
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class FlakyS3:
    """Jobs under `environment` go through `proxy`, and those under `direct` do not."""

    def __init__(self, host):
        self.server = make_server(
            host, 0, DomainDispatcherApplication(create_backend_app), threaded=True
        )
        self.proxy = Proxy(host, (host, self.server.server_port))
        self.direct = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.server.server_port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        proxied = f"http://{host}:{self.proxy.server_port}"
        self.environment = self.direct | {"AWS_ENDPOINT_URL": proxied}

    def filesystem(self):
        endpoint = self.direct["AWS_ENDPOINT_URL"]
        return s3fs.S3FileSystem(
            endpoint_url=endpoint, key="testing", secret=SECRET, use_listings_cache=False
        )


@contextlib.contextmanager
def serving_s3(bucket, host="127.0.0.1"):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = FlakyS3(host)
    for server in (s3.server, s3.proxy):
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        s3.filesystem().mkdir(bucket)
        yield s3
    finally:
        for server in (s3.server, s3.proxy):
            server.shutdown()
            server.server_close()
        s3_backends.reset()  # every moto server of a process shares them


@contextlib.contextmanager
def using_s3(environment, monkeypatch):
    """Have lknn, in this process, reach S3 as that environment says."""
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    S3.clear_instance_cache()
    yield
    S3.clear_instance_cache()
