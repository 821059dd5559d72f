"""A moto server on loopback that can be told to fail."""

import contextlib
import io
import logging
import threading

import numpy as np
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "not-a-real-secret-key"


def put(fs, key, values):
    np.save(content := io.BytesIO(), values)
    fs.pipe_file(key, content.getvalue())


class FlakyS3:
    def __init__(self, host):
        self.failing = threading.Event()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server(host, 0, self._answer, threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self._server.server_port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _answer(self, environ, start_response):
        if not self.failing.is_set():
            return self._moto(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>scripted</Message></Error>"]

    def filesystem(self):
        import s3fs

        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return s3fs.S3FileSystem(
            endpoint_url=endpoint, key="testing", secret=SECRET, use_listings_cache=False
        )


@contextlib.contextmanager
def serving_s3(bucket, host="127.0.0.1"):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = FlakyS3(host)
    threading.Thread(target=s3._server.serve_forever, daemon=True).start()
    try:
        s3.filesystem().mkdir(bucket)
        yield s3
    finally:
        s3._server.shutdown()
        s3_backends.reset()  # every moto server of a process shares them
