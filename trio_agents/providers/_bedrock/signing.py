"""Signs requests with the AWS credential chain."""

from typing import TYPE_CHECKING

import httpx

from ..._vocabulary.errors import DefinitionError
from .._credentials import Renewed, is_installed, require

if TYPE_CHECKING:
    from .sigv4 import SigV4


def configured_region(profile: str | None) -> str | None:
    """The region in the AWS configuration file, if botocore is there to read it."""
    if not is_installed("botocore"):
        return None
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        region: str | None = Session(profile=profile).get_config_variable("region")
    except BotoCoreError as error:
        raise DefinitionError(str(error)) from error
    return region


class Signer(Renewed["SigV4"]):
    _what = "AWS credentials"

    def __init__(self, region: str, profile: str | None) -> None:
        require("bedrock", "botocore")
        super().__init__()
        self._region = region
        self._profile = profile

    async def sign(self, request: httpx.Request) -> None:
        (await self.current()).sign(request)

    def _is_due(self) -> bool:
        return bool(getattr(self._source, "refresh_needed", bool)())

    def _fetch(self) -> "SigV4":
        from botocore.session import Session

        from .sigv4 import SigV4

        source = self._source or Session(profile=self._profile).get_credentials()
        if source is None:
            raise LookupError(
                "no AWS credentials were found; set AWS_BEARER_TOKEN_BEDROCK, pass api_key=, "
                "or configure them as for the AWS CLI"
            )
        self._source = source
        return SigV4(source.get_frozen_credentials(), "bedrock", self._region)
