"""botocore's signature, on an httpx request. Importing it needs the `bedrock` extra."""

import logging
import re
from hashlib import sha256

import httpx
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest


def _hide_token(record: logging.LogRecord) -> bool:
    """botocore logs each canonical request, which holds the session token."""
    record.msg = re.sub(r"(?<=x-amz-security-token:).+", "[key]", record.getMessage())
    record.args = ()
    return True


logging.getLogger("botocore.auth").addFilter(_hide_token)


class SigV4(SigV4Auth):
    def sign(self, request: httpx.Request) -> None:
        # Proxies may change any other header.
        signed = {
            name: value
            for name, value in request.headers.items()
            if name in ("host", "content-type") or name.startswith("x-amz")
        }
        twin = AWSRequest("POST", str(request.url), signed)
        twin.context["body"] = request.stream
        self.add_auth(twin)
        request.headers.update(dict(twin.headers.items()))

    def payload(self, request: AWSRequest) -> str:
        """The body's hash, with no need to join its pieces."""
        digest = sha256()
        for piece in request.context["body"]:
            digest.update(piece)
        return digest.hexdigest()
