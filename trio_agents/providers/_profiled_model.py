"""What the models of OpenAI's two protocols share."""

import re
from typing import Unpack, get_args

from attrs import evolve

from .._http.keys import ApiKey
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.requests import NOT_FORCED, ChatRequest, Effort
from ._caching import is_caching
from ._encoding import Json
from ._endpoints import find_endpoint
from ._http_model import HTTPModel, ModelOptions
from ._openai_models import cache_fields, check_settings, openai_rules
from ._profiles import COMPATIBLE, Profile

# Closed models, which a gateway passes on to their makers.
_OPENAIS = re.compile(r"(^|/)(ft:)?(gpt-\d|o\d(-|$))")
_HOSTED = re.compile(rf"{_OPENAIS.pattern}|claude|gemini|grok")


class ProfiledModel(HTTPModel):
    """A model of any vendor that speaks one of OpenAI's protocols."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        profile: Profile | str | None = None,
        organization: str | None = None,
        project: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        endpoint = find_endpoint(profile, base_url, api_key, organization, project)
        profile = endpoint.profile
        more = [it for names, lacks in profile.models_lack if re.match(names, name) for it in lacks]
        self.profile = profile._replace(lacks=(*profile.lacks, *more))
        self.output_mode = profile.output_mode
        self.think_tags = profile.name != "openai"
        self.cuts_prompts = profile.cuts_prompts
        is_grammar = profile.schema_is_grammar
        self.schema_is_grammar = not _HOSTED.search(name) if is_grammar is None else is_grammar
        self._rules = openai_rules(name) if profile.name == "openai" else None
        may_be_openai = profile.name == COMPATIBLE.name and bool(_OPENAIS.search(name))
        self._takes_cache_key = profile.cache_key or may_be_openai
        super().__init__(
            name,
            base_url=endpoint.url,
            api_key=endpoint.key,
            key_header=endpoint.key_header,
            headers=endpoint.headers,
            **options,
        )

    def _schema_excludes_tools(self, request: ChatRequest) -> bool:
        is_forced = request.settings.tool_choice not in NOT_FORCED
        return self.schema_is_grammar or (is_forced and "schema_when_forced" in self.profile.lacks)

    def _checked(self, request: ChatRequest) -> ChatRequest:
        """The request as this model takes it. Raises for a setting that the model lacks."""
        settings, lacks = request.settings, self.profile.lacks
        if settings.stop and "stop" in lacks:
            raise UnsupportedFeatureError(f"{self.name} takes no stop sequences")
        if settings.reasoning in lacks:
            efforts = ", ".join([it for it in get_args(Effort) if it not in lacks])
            raise UnsupportedFeatureError(
                f"{self.name} has no reasoning={settings.reasoning!r}; try one of {efforts}"
            )
        if self._rules is not None:
            check_settings(self._rules, self.name, settings)
            if settings.reasoning == "none" and not self._rules.efforts:
                return evolve(request, settings=evolve(settings, reasoning=None))
        return request

    def _cache_fields(self, request: ChatRequest, *, responses: bool) -> Json:
        if not self._takes_cache_key or self._cures.no_caching:
            return {}
        fields = cache_fields(self._rules, request, responses=responses) if self._rules else {}
        if request.reuse is not None and request.reuse.key and is_caching(request):
            fields["prompt_cache_key"] = request.reuse.key[:64]
        return fields
