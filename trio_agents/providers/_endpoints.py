"""Where a service of OpenAI's protocols is, and how it is told who asks."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import httpx

from .._http.keys import ApiKey
from .._vocabulary.errors import DefinitionError
from ._credentials import BearerToken, EntraToken, is_installed
from ._profiles import COMPATIBLE, OPENAI, PROFILES, Profile


class Endpoint(NamedTuple):
    profile: Profile
    url: httpx.URL
    key: ApiKey
    key_header: str
    headers: Mapping[str, str]


def find_endpoint(
    profile: Profile | str | None,
    base_url: str | None,
    api_key: ApiKey | None,
    organization: str | None = None,
    project: str | None = None,
) -> Endpoint:
    """With no profile, the address tells the vendor."""
    if profile is None:
        url, key = OPENAI.resolve(base_url, api_key)
        profile = profile_at(url)
        # The address and the header stay as OpenAI's SDK would have them.
        profile = profile._replace(path="", key_header="authorization", needs_key=False)
        base_url, api_key = str(url), key or api_key
    elif isinstance(profile, str):
        if profile.lower() not in PROFILES:
            raise DefinitionError(f"no profile {profile!r}; there are {', '.join(PROFILES)}")
        profile = PROFILES[profile.lower()]
    key_header = profile.key_header
    if profile.name == "azure":
        api_key, key_header = _azure_key(profile, base_url, api_key)
    elif isinstance(api_key, BearerToken):
        key_header = "authorization"
    url, key = profile.vendor.resolve(base_url, api_key)
    if profile.path and url.path == "/":
        url = url.copy_with(path=profile.path)
    if OPENAI.trusts(url):
        organization = organization or os.environ.get("OPENAI_ORG_ID")
        project = project or os.environ.get("OPENAI_PROJECT_ID")
    account = {"openai-organization": organization, "openai-project": project}
    headers = {name: value.strip() for name, value in account.items() if value}
    return Endpoint(profile, url, key, key_header, headers)


def profile_at(url: httpx.URL) -> Profile:
    return next((it for it in PROFILES.values() if it.vendor.owns(url.host)), COMPATIBLE)


def _azure_key(
    profile: Profile, base_url: str | None, api_key: ApiKey | None
) -> tuple[ApiKey | None, str]:
    """Azure takes a key in either header, but an Entra token only as a bearer."""
    url = profile.vendor.address(base_url)
    if (
        api_key is None
        and profile.vendor.trusts(url)
        and not os.environ.get("AZURE_OPENAI_API_KEY")
    ):
        if token := os.environ.get("AZURE_OPENAI_AD_TOKEN"):
            return token, "authorization"
        if profile.vendor.owns(url.host) and is_installed("azure.identity"):
            api_key = EntraToken()
    return api_key, "authorization" if callable(api_key) else profile.key_header
