"""Requests to a lighthouse's dashboard port, and to snapshot servers."""

import re
import ssl
import urllib.error
import urllib.request

from tests.support.cluster import Process, environment

TOKEN = environment()["CONVOY_TOKEN"]


def dashboard_of(lighthouse: Process) -> str:
    return re.findall(r"the dashboard is at (\S+)/", lighthouse.log)[0]


def fetch(url, token=TOKEN, method="GET", context: ssl.SSLContext | None = None, **headers):
    """Returns the status and the body."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with opener.open(urllib.request.Request(url, method=method, headers=headers), timeout=40) as reply:
            return reply.status, reply.read().decode(errors="replace")
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
