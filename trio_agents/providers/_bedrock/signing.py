"""Signs requests with the AWS credential chain, which may block and so runs in a thread."""

import threading
from importlib.util import find_spec
from typing import Any

import httpx
import trio

from ..._vocabulary.errors import AuthenticationError
from ..._vocabulary.extras import needs_extra


def configured_region() -> str | None:
    """The region in the AWS configuration file, if botocore is there to read it."""
    if find_spec("botocore") is None:
        return None
    from botocore.session import Session

    region: str | None = Session().get_config_variable("region")
    return region


class Signer:
    def __init__(self, region: str) -> None:
        with needs_extra("bedrock"):
            import botocore  # noqa: F401
        self._region = region
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._auth: Any = None

    def forget(self) -> None:
        """Go through the chain again before the next request."""
        self._credentials = None

    async def sign(self, request: httpx.Request) -> None:
        if self._is_due():
            # The thread changes nothing but this cache, so a cancelled call need not wait for it.
            await trio.to_thread.run_sync(self._refresh, abandon_on_cancel=True)
        self._auth.sign(request)

    def _is_due(self) -> bool:
        credentials = self._credentials
        return credentials is None or getattr(credentials, "refresh_needed", bool)()

    def _refresh(self) -> None:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        from .sigv4 import SigV4

        with self._lock:
            try:
                credentials = self._credentials or Session().get_credentials()
                if credentials is None:
                    raise AuthenticationError(
                        "no AWS credentials: set AWS_BEARER_TOKEN_BEDROCK, pass api_key=, "
                        "or configure them as for the AWS CLI"
                    )
                keys = credentials.get_frozen_credentials()
            except (BotoCoreError, ClientError, RuntimeError) as error:
                raise AuthenticationError(f"cannot get AWS credentials: {error}") from error
            self._auth = SigV4(keys, "bedrock", self._region)
            self._credentials = credentials
