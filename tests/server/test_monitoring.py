import httpx

from harness import prometheus, tiny
from harness.cluster import TOKEN_FILE

BASE, TUNED = "compass-0.0.1", "compass-0.0.2"


@prometheus.requires_prometheus
def test_prometheus_answers_every_query_of_the_grafana_dashboard(server, tmp_path):
    """A learning server's test has the queries of cascades."""

    def send_requests():
        server.post_request("a state long enough to be stored " * 30, tiny.TICKET, TUNED)
        server.post_request(
            "A near match.", {"team": tiny.TICKET["team"] | {"instructions": "?"}}, TUNED
        )

    def is_expected(labels, value):
        return labels["model"] in (BASE, TUNED) and value > 0

    queries = prometheus.list_dashboard_queries(of_cascades=False)
    prometheus.wait_for_queries(server, tmp_path, queries, send_requests, is_expected)


def test_the_ray_dashboard_needs_its_token(server):
    assert httpx.get(f"{server.dashboard_url}/api/serve/applications/").status_code == 401


def test_the_ray_dashboard_shows_the_versions_and_their_replicas(server, browser):
    from playwright.sync_api import expect

    token = {"authorization": f"Bearer {TOKEN_FILE.read_text().strip()}"}
    with browser.new_context(extra_http_headers=token) as context:
        context.route(
            lambda url: not url.startswith(server.dashboard_url), lambda route: route.abort()
        )
        page = context.new_page()
        page.goto(f"{server.dashboard_url}/#/serve")
        for version in ("compass-0.0.1", "compass-0.1.35"):
            expect(page.get_by_role("link", name=version).first).to_be_visible(timeout=60_000)
        page.goto(f"{server.dashboard_url}/#/serve/applications/{version}/{version}")
        replica = server.list_replicas(version)[0]["replica_id"]
        expect(page.get_by_role("link", name=replica)).to_be_visible(timeout=60_000)
