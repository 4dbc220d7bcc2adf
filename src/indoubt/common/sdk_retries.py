"""Client libraries that, by default, send a write again when its reply is lost."""

from typing import NamedTuple


class RetryingSdk(NamedTuple):
    user_agent: str  # a part of that header
    switch: str
    constructor: str = ""  # a pattern for the Python call that takes the switch
    argument: str = ""


_ONE_ATTEMPT = 'config=boto3.session.Config(retries={"total_max_attempts": 1})'
RETRYING_SDKS = {
    "slack_sdk": RetryingSdk(
        " slackclient/", "WebClient(..., retry_handlers=[])", r"[\w.]*WebClient\(", "retry_handlers=[]"
    ),
    "@slack/web-api": RetryingSdk("@slack:web-api/", "new WebClient(token, { retryConfig: { retries: 0 } })"),
    "boto3": RetryingSdk(
        "Botocore/", f"boto3.client(..., {_ONE_ATTEMPT})", r"boto3\.(client|resource)\((?!.*bedrock)", _ONE_ATTEMPT
    ),
    "The AWS SDK": RetryingSdk("aws-sdk-js/", "maxAttempts: 1"),
    "PyGithub": RetryingSdk("PyGithub/", "Github(..., retry=None)", r"([\w.]*\.)?Github\(", "retry=None"),
    "Octokit": RetryingSdk("octokit.js/", "new Octokit({ retry: { enabled: false } })"),
    # Even with RETRIES = 1, it sends once more when the connection closes with no reply.
    "httplib2": RetryingSdk("(gzip)", "# it has no switch: send this write with requests, or an AuthorizedSession"),
}


def find_retrying_sdk(user_agent: str) -> str | None:
    return next((name for name, sdk in RETRYING_SDKS.items() if sdk.user_agent in user_agent), None)
