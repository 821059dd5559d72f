"""This module extends s3fs, and is imported only when a location is on S3."""

from collections.abc import Sequence
from typing import Any

from s3fs import S3FileSystem

from lknn.fence import active_fence

_KEYS_PER_DELETE = 1000  # the most that S3 takes in one request


class S3(S3FileSystem):
    """This file system checks the job's fence before every write, and deletes keys in batches."""

    _hooked_client: Any = None

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        if client is not self._hooked_client:
            # botocore raises this event for each retry too, which may come minutes after the first.
            client.meta.events.register("before-send.s3", self._check_fence, unique_id="lknn-fence")
            self._hooked_client = client
        return client

    async def _check_fence(self, request: Any, **_: Any) -> None:
        if request.method not in ("GET", "HEAD") and (fence := active_fence.get()):
            await fence.check(self)

    async def owner_of(self, lock: str) -> str | None:
        """Return the owner that a lock object names, or None if there is no lock."""
        bucket, key, _ = self.split_path(lock)
        try:
            reply = await self._call_s3("head_object", Bucket=bucket, Key=key)
        except FileNotFoundError:
            return None
        return reply["Metadata"].get("owner")

    def delete_keys(self, keys: Sequence[str]) -> None:
        """Delete objects of one bucket, each given as `bucket/key`.

        s3fs's own `rm` takes brackets in a name for a pattern, and ignores keys that S3 refuses.
        """
        if len(keys) == 1:
            self.rm_file(keys[0])
            return
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            batch = [key.partition("/") for key in keys[start : start + _KEYS_PER_DELETE]]
            bucket, objects = batch[0][0], [{"Key": key} for _, _, key in batch]
            reply = self.call_s3(
                "delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True}
            )
            for refusal in reply.get("Errors", ()):
                raise OSError(f"Cannot delete s3://{bucket}/{refusal['Key']}: {refusal['Message']}")
