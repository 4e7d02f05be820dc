"""Each library's model for each provider, at a given address."""

import os
import warnings
from contextlib import AsyncExitStack
from dataclasses import dataclass

from _peers import Job

for variable in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[variable]
os.environ.update(
    AWS_ACCESS_KEY_ID="AKIDEXAMPLE",
    AWS_SECRET_ACCESS_KEY="not-a-secret",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
warnings.filterwarnings("ignore", "Model .* is deprecated")
KEY, REGION = {"api_key": "unused"}, "us-east-1"
NAMES = {
    "OpenAIResponses": "gpt-5",
    "Anthropic": "claude-sonnet-4-5",
    "Gemini": "gemini-3-flash",
    "Bedrock": "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
}


@dataclass(frozen=True)
class ProviderJob(Job):
    provider: str = ""
    opened: "Opened | None" = None

    def address(self, url):
        least = self.image * 4 // 3 + self.messages * 80 + self.tools * 80
        return f"{url}/{self.script},result={self.result},least={least}"

    def model(self, library, url):
        return MODELS[library](self.provider, NAMES[self.provider], self.address(url), self.opened)


class Opened(AsyncExitStack):
    """The clients of one timing that must be entered or closed."""

    bedrock = None

    async def open_bedrock(self, url):
        from aiobotocore.session import get_session

        client = get_session().create_client("bedrock-runtime", REGION, endpoint_url=url)
        self.bedrock = await self.enter_async_context(client)


def trio_agents(provider, name, url, opened):
    from trio_agents import providers

    options = {"region": REGION} if provider == "Bedrock" else KEY
    return getattr(providers, provider)(name, base_url=url, **options)


def agno(provider, name, url, opened):
    if provider == "OpenAIResponses":
        from agno.models.openai import OpenAIResponses

        return OpenAIResponses(id=name, base_url=url, **KEY)
    if provider == "Anthropic":
        from agno.models.anthropic import Claude

        return Claude(id=name, client_params={"base_url": url}, **KEY)
    if provider == "Gemini":
        from agno.models.google import Gemini

        model = Gemini(id=name, client_params={"http_options": {"base_url": url}}, **KEY)
        opened.push_async_callback(model.get_client().aio.aclose)
        return model
    from agno.models.aws import AwsBedrock

    # Left to itself, it builds a client for each request.
    return AwsBedrock(id=name, async_client=opened.bedrock)


def openai_agents(provider, name, url, opened):
    from agents import OpenAIResponsesModel
    from openai import AsyncOpenAI

    return OpenAIResponsesModel(name, AsyncOpenAI(base_url=url, **KEY))


def langchain(provider, name, url, opened):
    if provider == "OpenAIResponses":
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model=name, base_url=url, use_responses_api=True, **KEY)
    if provider == "Anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=name, base_url=url, max_tokens=4096, **KEY)
    if provider == "Gemini":
        from langchain_google_genai import ChatGoogleGenerativeAI

        model = ChatGoogleGenerativeAI(model=name, base_url=url, **KEY)
        opened.push_async_callback(model.client.aio.aclose)
        return model
    from langchain_aws import ChatBedrockConverse

    return ChatBedrockConverse(model=name, base_url=url, region_name=REGION)


def pydantic_ai(provider, name, url, opened):
    if provider == "OpenAIResponses":
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIResponsesModel(name, provider=OpenAIProvider(base_url=url, **KEY))
    if provider == "Anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(name, provider=AnthropicProvider(base_url=url, **KEY))
    if provider == "Gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(name, provider=GoogleProvider(base_url=url, **KEY))
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    return BedrockConverseModel(name, provider=BedrockProvider(base_url=url, region_name=REGION))


MODELS = {it.__name__: it for it in (trio_agents, agno, openai_agents, langchain, pydantic_ai)}
