"""`helm test`: the Service at this URL is healthy and, unless only tenants have keys, generates."""

import json
import os
import ssl
import sys
import urllib.request

headers = {"Authorization": f"Bearer {os.environ.get('KEY', '').strip()}", "Content-Type": "application/json"}
trust = ssl.create_default_context()
trust.check_hostname = False  # a certificate need not name the Service
trust.verify_mode = ssl.CERT_NONE


def call(path, body=None):
    request = urllib.request.Request(sys.argv[1] + path, body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120, context=trust) as response:
        return json.load(response)


print("Health:", call("/health")["status"])
if "KEY" in os.environ or not os.environ["TENANTS"]:
    answer = call("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True})
    assert answer["usage"]["completion_tokens"] == 4, answer
    print("Generated 4 tokens with", answer["model"])
