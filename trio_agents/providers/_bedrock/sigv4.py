"""botocore's signature, on an httpx request. Importing it needs the `bedrock` extra."""

from hashlib import sha256
from time import gmtime, strftime

import httpx
from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
from botocore.awsrequest import AWSRequest


class SigV4(SigV4Auth):
    def sign(self, request: httpx.Request) -> None:
        """The steps of `add_auth`, which would log the session token and want the body joined."""
        headers, now = request.headers, strftime(SIGV4_TIMESTAMP, gmtime())
        headers["x-amz-date"] = now
        if token := self.credentials.token:
            headers["x-amz-security-token"] = token
        # Proxies may change any other header.
        signed = {
            name: value
            for name, value in headers.items()
            if name in ("host", "content-type") or name.startswith("x-amz")
        }
        twin = AWSRequest("POST", str(request.url), signed)
        twin.context.update(timestamp=now, body=request.stream)
        canonical = self.canonical_request(twin)
        signature = self.signature(self.string_to_sign(twin, canonical), twin)
        _, names, _ = canonical.rsplit("\n", 2)  # The signed headers come before the body's hash.
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.scope(twin)}, "
            f"SignedHeaders={names}, Signature={signature}"
        )

    def payload(self, request: AWSRequest) -> str:
        digest = sha256()
        for piece in request.context["body"]:
            digest.update(piece)
        return digest.hexdigest()
