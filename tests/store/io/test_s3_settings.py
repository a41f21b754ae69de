"""No test here makes a request. botocore, which moto brings, is the oracle."""

import os
import random

import pytest
from botocore.session import Session

import tilebank
from tests.store.makers import contents, expected, fill
from tilebank.errors import InputError
from tilebank.store.io.clients import lance_options, without_credentials
from tilebank.store.io.s3_settings import s3_settings

CONFIG = """\
[default]
region = eu-west-1
endpoint_url = http://127.0.0.1:1
aws_access_key_id = dummy-config
aws_secret_access_key = dummy-config-secret
[profile lab]
region = eu-west-2
endpoint_url = http://127.0.0.1:2
services = own
[services own]
s3 =
  endpoint_url = http://127.0.0.1:3
"""
CREDENTIALS = (
    "[lab]\naws_access_key_id = dummy-lab\naws_secret_access_key = dummy%lab\naws_session_token = dummy=token\n"
)
VARIABLES = [
    {"AWS_PROFILE": "lab"},
    {"AWS_DEFAULT_REGION": "eu-west-3"},
    {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:4"},
    {"AWS_ENDPOINT_URL": "http://127.0.0.1:5"},
    {"AWS_ENDPOINT": "http://127.0.0.1:6"},
    {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"},
]


@pytest.fixture(autouse=True)
def aws_files(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name, text in {"CONFIG": CONFIG, "SHARED_CREDENTIALS": CREDENTIALS}.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setenv(f"AWS_{name}_FILE", str(tmp_path / name))


@pytest.mark.parametrize("seed", range(10))
def test_the_settings_are_those_of_aws_own_client(seed, monkeypatch):
    for variables in random.Random(seed).sample(VARIABLES, seed % 4):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
    session, settings = Session(), s3_settings()
    client, keys = session.create_client("s3").meta, session.get_credentials()
    assert (settings.endpoint, settings.region) == (client.endpoint_url, client.region_name)
    assert settings.keys == (keys.access_key, keys.secret_key, keys.token or "")
    assert (lance_options()["aws_endpoint"], lance_options()["aws_region"]) == (settings.endpoint, settings.region)
    assert "dummy" not in repr(settings) + without_credentials(" ".join(settings.keys))


def test_aws_region_comes_first_and_aws_endpoint_last(tmp_path, monkeypatch):
    (tmp_path / "CONFIG").write_text("[default]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    monkeypatch.setenv("AWS_ENDPOINT", "http://127.0.0.1:6")
    assert (s3_settings().region, s3_settings().endpoint) == ("eu-north-1", "http://127.0.0.1:6")


def test_faulty_aws_files_are_named_and_leave_local_stores_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(InputError, match="profile typo"):
        s3_settings()
    (tmp_path / "SHARED_CREDENTIALS").write_text("dummy-secret\n")
    with pytest.raises(InputError, match="SHARED_CREDENTIALS is not") as raised:
        s3_settings()
    assert "dummy" not in str(raised.value)
    assert contents(fill(tilebank.open(tmp_path / "local", create=True), "a")) == expected("a")
