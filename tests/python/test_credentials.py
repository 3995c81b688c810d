"""Credentials and endpoints for S3, against one mock that is S3, STS and the other sources.

It is also the program's proxy, so a request for any other host ends there.
"""

import json
import re
import textwrap
from urllib.parse import parse_qs

import pytest
from proxy import Mock, proxied_by, serve
from reading import Reader

TABLE, COLUMNS = "'s3://bucket/t.csv'", {"x": [1]}
ROLE = "arn:aws:iam::123456789012:role/reader"
LATE, PAST = "2999-01-01T00:00:00Z", "2001-01-01T00:00:00Z"
KEYS = "aws_access_key_id = dummy-own\naws_secret_access_key = dummy\n"


class Aws(Mock):
    def __init__(self):
        # One for each time that credentials are asked for. None refuses.
        self.expiries, self.issued = [LATE], 0
        super().__init__(self.route)

    def route(self, request):
        if not request.path.startswith("/"):
            return 403, {}, ""
        if "/bucket/" in request.path:
            return serve(request, b"x\n1\n")
        if request.path.endswith(("/token", "/security-credentials/")):
            return 200, {"x-aws-ec2-metadata-token-ttl-seconds": 600}, "lab"
        if not (expiry := self.expiries.pop(0) if self.expiries else None):
            error = f"<Code>Refused</Code><Message>{request.headers} hush</Message>"
            return 403, {}, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>"
        self.issued += 1
        keys = {"AccessKeyId": f"dummy-{self.issued}", "SecretAccessKey": "dummy"}
        keys["Expiration"] = expiry
        if request.method == "GET":
            return 200, {}, json.dumps(keys | {"Token": "dummy-token"})
        action, keys["SessionToken"] = parse_qs(request.body)["Action"][0], "dummy-token"
        body = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        for tag in ["Credentials", f"{action}Result", f"{action}Response"]:
            body = f"<{tag}>{body}</{tag}>"
        return 200, {}, body

    def asked(self, path):
        return [request for request in self.requests if request.path.startswith(path)]

    def signers(self, path="/s3"):
        signatures = [request.headers["Authorization"] for request in self.asked(path)]
        return [re.search("Credential=(.*?)/", signature)[1] for signature in signatures]


@pytest.fixture
def aws():
    with Aws() as server:
        yield server
    assert [it.path for it in server.requests if not it.path.startswith("/")] == []


@pytest.fixture
def reader(program, tmp_path, aws):
    env = {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL_S3": f"{aws.url}/s3",
        "AWS_ENDPOINT_URL_STS": f"{aws.url}/sts",
        "AWS_METADATA_ENDPOINT": aws.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": aws.url,
    }
    return Reader(program, tmp_path, env | proxied_by(aws))


@pytest.mark.parametrize(
    "settings",
    [
        "services = own\nendpoint_url = {0}/other\n[services own]\ns3 =\n  endpoint_url = {0}/s3",
        "services = own\n[services own]\ns3 =\n  endpoint_url = {0}/s3",
        "endpoint_url = {0}/s3\n[services unused]\ns3 =\n  endpoint_url = {0}/other",
        "s3 =\n  endpoint_url = {0}/s3\nec2 =\n  endpoint_url = {0}/other",
    ],
    ids=["services first", "services", "profile", "nested"],
)
def test_the_endpoint_of_a_profile(reader, aws, settings):
    reader.write(".aws/config", f"[profile lab]\nregion = mars-1\n{settings.format(aws.url)}\n")
    reader.write(".aws/credentials", f"[lab]\n{KEYS}")
    del reader.env["AWS_ENDPOINT_URL_S3"]
    reader.env["AWS_SESSION_TOKEN"] = "stale"
    assert reader.columns(f"read_csv({TABLE}, profile => 'lab')") == COLUMNS
    assert aws.asked("/s3") == aws.requests
    for request in aws.requests:
        assert "/mars-1/s3/" in request.headers["Authorization"]
        assert "stale" not in str(request.headers)

    aws.requests.clear()
    reader.env |= {"AWS_PROFILE": "lab", "AWS_ENDPOINT_URL": f"{aws.url}/variable"}
    assert reader.columns(TABLE) == COLUMNS
    assert aws.asked("/variable") == aws.requests


def test_keys_in_variables_come_before_a_profile_unless_the_spec_names_it(reader, aws):
    reader.write(".aws/config", f"[default]\nregion = mars-1\n{KEYS}")
    reader.env |= {"AWS_ACCESS_KEY_ID": "dummy-variable", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for option, signer in [("", "dummy-variable"), (", profile => 'default'", "dummy-own")]:
        aws.requests.clear()
        assert reader.columns(f"read_csv({TABLE}{option})") == COLUMNS
        assert set(aws.signers()) == {signer}
        assert "/mars-1/" in aws.requests[0].headers["Authorization"]


@pytest.mark.parametrize(("one", "other"), [("profile lab", "lab"), ("lab", "profile lab")])
def test_indented_settings_under_either_heading(reader, aws, one, other):
    reader.write(".aws/config", f"[{one}]\n # note\n  s3 =\n    endpoint_url = {aws.url}/s3\n")
    reader.write(".aws/credentials", f"[{other}]\n{textwrap.indent(KEYS, '    ')}")
    del reader.env["AWS_ENDPOINT_URL_S3"]
    assert reader.columns(f"read_csv({TABLE}, profile => 'lab')") == COLUMNS
    assert set(aws.signers()) == {"dummy-own"}


def use_a_role(reader, source="source_profile = own"):
    reader.write(".aws/config", f"[default]\nrole_arn = {ROLE}\n{source}\n[profile own]\n{KEYS}")


def test_a_profile_that_assumes_a_role(reader, aws):
    use_a_role(reader)
    assert reader.columns(TABLE) == COLUMNS
    assert aws.signers("/sts") == ["dummy-own"] and set(aws.signers()) == {"dummy-1"}
    assert parse_qs(aws.asked("/sts")[0].body)["RoleArn"] == [ROLE]
    assert aws.asked("/s3")[0].headers["X-Amz-Security-Token"] == "dummy-token"


def test_a_role_that_is_refused_is_named_without_the_reply(reader, aws):
    use_a_role(reader)
    aws.expiries = []
    message = reader.error(TABLE)
    assert "credentials could not be loaded" in message and "Refused" in message
    assert "hush" not in message and aws.asked("/sts") == aws.requests


def test_a_web_identity(reader, aws):
    token = reader.write("token", "dummy-identity")
    reader.env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": str(token), "AWS_ROLE_ARN": ROLE}
    assert reader.columns(TABLE) == COLUMNS
    assert parse_qs(aws.asked("/sts")[0].body)["WebIdentityToken"] == ["dummy-identity"]
    assert set(aws.signers()) == {"dummy-1"}


def test_a_credential_process(reader, aws):
    keys = {"Version": 1, "AccessKeyId": "dummy-process", "SecretAccessKey": "dummy"}
    printed = reader.write("keys.json", json.dumps(keys))
    reader.write(".aws/config", f"[default]\ncredential_process = /bin/cat {printed}\n")
    assert reader.columns(TABLE) == COLUMNS
    assert set(aws.signers()) == {"dummy-process"}


@pytest.mark.parametrize("variable", ["TOKEN", "TOKEN_FILE"])
def test_a_container_and_its_token(reader, aws, variable):
    token = "dummy-pass" if variable == "TOKEN" else str(reader.write("token", "dummy-pass"))
    reader.env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{aws.url}/container"
    reader.env[f"AWS_CONTAINER_AUTHORIZATION_{variable}"] = token
    assert reader.columns(TABLE) == COLUMNS
    assert [it.headers["Authorization"] for it in aws.asked("/container")] == ["dummy-pass"]
    assert set(aws.signers()) == {"dummy-1"}


@pytest.mark.parametrize("refusals", [0, 1])
def test_credentials_are_renewed_when_they_expire_and_only_then(reader, aws, refusals):
    use_a_role(reader)
    aws.expiries = [PAST, *[None] * refusals, LATE]
    assert reader.columns("read_csv(['s3://bucket/a.csv', 's3://bucket/b.csv'])") == {"x": [1, 1]}
    first, *later = aws.signers()
    assert first == "dummy-1" and len(later) > 1 and set(later) == {"dummy-2"}
    assert len(aws.asked("/sts")) == 2 + refusals


def test_a_profile_reaches_the_metadata_service_only_when_the_user_opts_in(reader, aws):
    use_a_role(reader, "credential_source = Ec2InstanceMetadata")
    assert "SQL_LOADER_INSTANCE_METADATA=1" in reader.error(TABLE)
    assert aws.requests == []
    reader.env["SQL_LOADER_INSTANCE_METADATA"], aws.expiries = "1", [LATE, LATE]
    assert reader.columns(TABLE) == COLUMNS
    assert aws.signers("/sts") == ["dummy-1"] and set(aws.signers()) == {"dummy-2"}


def test_the_first_version_of_the_metadata_service(reader, aws):
    def without_tokens(request):
        return (403, {}, "") if request.method == "PUT" else aws.route(request)

    aws.answer = without_tokens
    reader.env |= {"SQL_LOADER_INSTANCE_METADATA": "1", "AWS_IMDSV1_FALLBACK": "true"}
    assert reader.columns(TABLE) == COLUMNS
    assert set(aws.signers()) == {"dummy-1"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[profile other]\n", 'profile "lab" is not in ~/.aws'),
        ("[profile lab]\nregion = mars-1\n", 'profile "lab" has no credentials'),
        ("[profile lab]\naws_secret_access_key hush\n", "config: error parsing on line 2"),
        (f"[profile lab]\nservices = onw\n{KEYS}[services own]\n", "add [services onw]"),
        (f"[profile lab]\nrole_arn = {ROLE}\nsource_profile = gone\n", "`gone` was not defined"),
    ],
    ids=["absent", "empty", "malformed", "no services", "no source"],
)
def test_a_profile_that_cannot_serve_is_an_error_before_any_request(reader, aws, text, problem):
    reader.write(".aws/config", text)
    reader.env["AWS_PROFILE"] = "lab"
    message = reader.error(TABLE)
    assert problem in message and "help:" in message and "hush" not in message
    assert aws.requests == []
