"""Helpers that read a real node's Prometheus endpoint."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.admin import admin_status


def get(node, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{admin_status(node)['metrics_address']}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape(node):
    families = text_string_to_metric_families(get(node, "/metrics")[1])
    return {
        (sample.name.removeprefix("ascend_store_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
