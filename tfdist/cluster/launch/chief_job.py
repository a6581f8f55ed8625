"""Asks Kubernetes about the chief's Job, so that other pods can tell a Pending chief from one that has ended."""

import http.client
import json
import os
import ssl
import urllib.request
from pathlib import Path
from typing import Literal

from tfdist.config.values import join_address

CHIEF_JOB_VARIABLE = "TFDIST_CHIEF_JOB"
"""The environment variable that holds the name of the chief's Job, in a pod that may read that Job."""
ACCOUNT_FOLDER = "/mnt/account"
"""The folder in which such a pod has its `token`, its `namespace`, and the API server's `ca.crt`."""

_CALL_SECONDS = 5.0

JobState = Literal["active", "complete", "failed"]


def state_of_chief_job() -> JobState | None:
    """Returns the state of the chief's Job, or None outside such a pod, and if the API server does not say."""
    name = os.environ.get(CHIEF_JOB_VARIABLE)
    if not name:
        return None
    try:
        server = join_address(os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"]))
        namespace, token = (Path(ACCOUNT_FOLDER, file).read_text() for file in ("namespace", "token"))
        tls = ssl.create_default_context(cafile=Path(ACCOUNT_FOLDER, "ca.crt"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        url = f"https://{server}/apis/batch/v1/namespaces/{namespace}/jobs/{name}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        with opener.open(request, timeout=_CALL_SECONDS) as reply:
            conditions = json.load(reply).get("status", {}).get("conditions", [])
    except (OSError, http.client.HTTPException, KeyError, ValueError):
        return None
    holding = {condition["type"] for condition in conditions if condition["status"] == "True"}
    return "failed" if holding & {"Failed", "FailureTarget"} else "complete" if "Complete" in holding else "active"
