"""A made-up value for a variable, in the shape that its SDK insists on."""

import re
from fnmatch import fnmatchcase

from indoubt.tester.boundaries.http.profile import all_profiles

DUMMY = "stand-in"

_SHAPES = {
    "AZURE*ENDPOINT": "https://stand-in.openai.azure.com",
    "*API_VERSION": "2024-10-21",
    "*ANTHROPIC*KEY": "sk-ant-stand-in",
    "*OPENAI*KEY": "sk-stand-in",
    "*TELEGRAM*TOKEN": "123456789:standin0000000000000000000000000000",
    "GOOGLE_CLOUD_LOCATION": "us-central1",
    "*EMAIL": "customer@example.com",
    "*PHONE*": "+15005550006",
    **dict.fromkeys(("*DB_PORT", "*DATABASE_PORT", "PG*PORT", "*POSTGRES*PORT"), "5432"),
    **dict.fromkeys(("*DB_HOST", "*DATABASE_HOST", "PG*HOST", "*POSTGRES*HOST", "*REDIS*HOST"), "localhost"),
    "*REDIS*PORT": "6379",
    "*REDIS_DB": "0",
    "*PORT": "8000",
    "*_ID": "1001",
}
# Errors that do not name the variables that would mend them.
_NEEDS = {
    r"NoRegionError|must specify a region|Region is missing": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    r"NoCredentialsError|Unable to locate credentials|Could not load credentials": (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
    ),
    r"No API key was provided|Missing key inputs argument": ("GOOGLE_API_KEY",),
    r"Credentials are required to create a TwilioClient": ("TWILIO_ACCOUNT_SID", "TWILIO_AUTH_TOKEN"),
}
_NAME = r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+"
_COMPLAINT = re.compile(
    r"(?i)missing|not set|unset|must|required|provide|environment|please set|\bset\b|not found|unbound"
)
_LOOKED_UP = re.compile(r"""<frozen os>.*\n(?:\s.*\n)*KeyError: '(\w+)'|\bos\.py.*\n(?:\s.*\n)*KeyError: '(\w+)'""")
_SETTINGS_FIELD = re.compile(r"validation errors? for \w*(?:Settings|Config)\w*\n(\w+)\n\s+Field required")


def shaped_dummy(name: str) -> str | None:
    """None if nothing is known of its shape."""
    shapes = (*(pair for profile in all_profiles().values() for pair in profile.variables.items()), *_SHAPES.items())
    return next((value for pattern, value in shapes if fnmatchcase(name, pattern)), None)


def variables_asked_for(error: str) -> list[str]:
    """Those that an error says are missing, likeliest first."""
    names = [name for found in _LOOKED_UP.findall(error) for name in found if name]
    names += [name.upper() for name in _SETTINGS_FIELD.findall(error)]
    names += [name for pattern, needed in _NEEDS.items() if re.search(pattern, error) for name in needed]
    for line in error.strip().splitlines()[-12:] if not names else ():
        if not line[:1].isspace() and (_COMPLAINT.search(line) or "KeyError" in line):
            names += [name for name in re.findall(rf"\b{_NAME}\b", line) if not name.startswith("ERR_")][:1]
    return list(dict.fromkeys(names))
