"""Signatures and the credential chain, with dummy keys and botocore as the judge."""

import datetime
import json
import os
import sys
import threading

import pytest
import trio

from tests.support.protocols import BEDROCK
from tests.support.requests import request
from tests.support.server import reply, serve
from trio_agents import AuthenticationError, DefinitionError, Image, MissingExtraError, UserMessage
from trio_agents.providers import Bedrock

pytest.importorskip("botocore")
import botocore.auth
import botocore.session

ARN = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-4-5-v1:0"


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))


@pytest.fixture
def dummy_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-session-token")


def key_ids(server):
    return [it.headers["authorization"].split("=")[1].split("/")[0] for it in server.requests]


@pytest.mark.parametrize(("name", "size"), [(BEDROCK.model_name, 1), (ARN, 100_000)])
async def test_our_signature_equals_that_of_botocores_client(dummy_keys, monkeypatch, name, size):
    pytest.importorskip("botocore", "1.45")  # For the clock that this test stops.
    now = datetime.datetime(2026, 1, 2)
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: now)

    def through_botocore(body):
        session = botocore.session.Session()
        client = session.create_client("bedrock-runtime", "eu-west-1", endpoint_url=server.url)
        client.meta.events.register("before-call", lambda params, **_: params.update(body=body))
        client.converse(modelId=name)
        client.close()

    async with (
        serve(BEDROCK.answer("ok")) as server,
        Bedrock(name, base_url=server.url, region="eu-west-1") as model,
    ):
        await model.chat(request(UserMessage(Image(bytes(size), "image/png"))))
        await trio.to_thread.run_sync(through_botocore, server.requests[0].body)
    ours, theirs = server.requests
    assert ours.path == theirs.path
    for header in ("authorization", "x-amz-date", "x-amz-security-token"):
        assert ours.headers[header] == theirs.headers[header]


async def test_no_credential_reaches_the_debug_log(dummy_keys, caplog):
    caplog.set_level("DEBUG")
    async with BEDROCK.served(BEDROCK.answer("ok"), api_key=None, region="eu-west-1") as (_, model):
        await model.chat(request())
    assert "x-amz-security-token:[key]" in caplog.text
    assert "a-session-token" not in caplog.text
    assert "not-a-secret" not in caplog.text


async def test_credentials_are_fetched_off_the_loop_and_refreshed_when_due(tmp_path, monkeypatch):
    def issue(key, minutes):
        ends = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
        keys = {"AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t"}
        issued.write_text(json.dumps({"Version": 1, "Expiration": ends.isoformat(), **keys}))

    def spy(session):
        threads.append(threading.current_thread())
        return original(session)

    issued, threads, original = tmp_path / "issued", [], botocore.session.Session.get_credentials
    monkeypatch.setattr(botocore.session.Session, "get_credentials", spy)
    config = f"[default]\nregion = ap-south-1\ncredential_process = cat {issued}\n"
    (tmp_path / "config").write_text(config)
    async with serve(BEDROCK.answer("ok")) as server, Bedrock("m", base_url=server.url) as model:
        for key, minutes in [("SOON", 5), ("LONG", 60), ("UNNEEDED", 60)]:
            issue(key, minutes)
            await model.chat(request())
    assert key_ids(server) == ["SOON", "LONG", "LONG"]
    assert "/ap-south-1/bedrock/" in server.requests[0].headers["authorization"]
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


async def test_an_expired_token_makes_it_read_the_file_again(tmp_path):
    def save(key):
        text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n"
        (tmp_path / "credentials").write_text(text)

    def expired(request):
        save("NEW")
        headers = {"x-amzn-errortype": "ExpiredTokenException:x", "retry-after-ms": "1"}
        return reply({"message": "expired"}, 403, headers)

    save("OLD")
    async with (
        serve(expired, BEDROCK.answer("ok")) as server,
        Bedrock("m", base_url=server.url, region="us-east-1") as model,
    ):
        await model.chat(request())
    assert key_ids(server) == ["OLD", "NEW"]


async def test_a_session_token_is_in_no_error(dummy_keys):
    async with (
        serve(reply({"message": "x-amz-security-token:a-session-token"}, 403)) as server,
        Bedrock("m", base_url=server.url, region="us-east-1") as model,
    ):
        with pytest.raises(AuthenticationError) as caught:
            await model.chat(request())
    assert "a-session-token" not in str(caught.value)


async def test_no_credentials():
    async with (
        serve(BEDROCK.answer("ok")) as server,
        Bedrock("m", base_url=server.url, region="us-east-1") as model,
    ):
        with pytest.raises(AuthenticationError, match="no AWS credentials"):
            async with model.stream(request()):
                pass
    assert not server.accepted


def test_only_signing_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    assert Bedrock("m", region="us-east-1", api_key="k").name == "m"
    with pytest.raises(MissingExtraError, match="bedrock"):
        Bedrock("m", region="us-east-1")


async def test_a_named_profile_outranks_the_environment(dummy_keys, tmp_path, monkeypatch):
    text = "[work]\naws_access_key_id = WORK\naws_secret_access_key = s\n"
    (tmp_path / "credentials").write_text(text)
    (tmp_path / "config").write_text("[profile work]\nregion = eu-north-1\n")
    async with serve(BEDROCK.answer("ok")) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "someone-elses")
        async with Bedrock("m", profile="work") as model:
            await model.chat(request())
    assert key_ids(server) == ["WORK"]
    assert "/eu-north-1/" in server.requests[0].headers["authorization"]
    with pytest.raises(DefinitionError, match="play"):
        Bedrock("m", profile="play")


async def test_a_profile_that_assumes_a_role(tmp_path, monkeypatch):
    keys = (
        "<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        "<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
    )
    issued = f"<R><AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult></R>"
    (tmp_path / "config").write_text(
        "[profile base]\naws_access_key_id = BASE\naws_secret_access_key = s\n"
        "[profile work]\nregion = us-east-1\nsource_profile = base\n"
        "role_arn = arn:aws:iam::123456789012:role/agents\n"
    )
    async with serve(reply(issued.encode())) as sts, serve(BEDROCK.answer("ok")) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        async with (
            Bedrock("m", profile="work", base_url=server.url) as model,
            trio.open_nursery() as nursery,
        ):
            for _ in range(5):
                nursery.start_soon(model.chat, request())
    assert (key_ids(sts), key_ids(server)) == (["BASE"], ["ROLE"] * 5)
