"""The dashboard in headless Chromium. With SCREENSHOTS set to a folder, it leaves pictures there."""

import os
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.web import TOKEN, dashboard_of

pytestmark = pytest.mark.unsanitized
expect.set_options(timeout=40_000)


@pytest.fixture
def page(cluster):
    base, requests, complaints = dashboard_of(cluster.lighthouse), [], []
    with sync_playwright() as driver:
        arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: "Content Security" in line.text and complaints.append(line.text))
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else complaints.append(dialog),
        )
        page.goto(base)
        yield page
        browser.close()
    assert not complaints and all(url.startswith(base) for url in requests)


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Open").click()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def linger():
    time.sleep(8 if os.environ.get("SCREENSHOTS") else 0)


def test_an_operator_watches_a_job_and_kills_and_drains_replicas(cluster, page):
    log_in(page, "wrong")
    expect(page.get_by_text("The token is wrong")).to_be_visible()
    photograph(page, "login")
    log_in(page, TOKEN)
    expect(page.get_by_text("No job has connected")).to_be_visible()

    cluster.settings, cluster.arguments = {"job": "language-model", "min_replicas": 2}, ["delay_ms=40"]
    workers = cluster.start("node-0", "node-1", "node-2", "node-3 delay_ms=200", "node-4")
    cluster.worker("node-9", job="vision", min_replicas=3)
    page.get_by_role("button", name="language-model").click()
    expect(page.locator("#replicas .pill")).to_have_text(["training"] * 5)
    expect(page.locator("#slowest")).to_have_text("node-3")
    linger()
    page.get_by_role("row", name="node-1").get_by_role("button", name="Kill").click()
    assert workers[1].wait() == 24
    expect(page.get_by_role("row", name="node-1")).to_contain_text("gone")
    linger()
    cluster.worker("node-1")
    expect(page.locator("#events")).to_contain_text("node-1 has healed")
    linger()
    page.get_by_role("row", name="node-3").get_by_role("button", name="Drain").click()
    assert workers[3].wait() == 0
    expect(page.get_by_role("row", name="node-3")).to_contain_text("left")
    linger()
    expect(page.locator("#failures")).to_have_text("1")
    expect(page.locator("#line")).not_to_have_attribute("d", "")
    photograph(page, "dashboard")

    page.get_by_role("button", name="vision").click()
    expect(page.locator("#waiting")).to_have_text("Waiting for 3 replicas; 1 is here")
    cluster.lighthouse.kill()
    expect(page.get_by_text("The lighthouse does not answer")).to_be_visible()
    page.emulate_media(color_scheme="dark")
    photograph(page, "waiting")


def test_names_stay_text_in_the_page_and_in_its_requests(cluster, page):
    name = """<img src=x onerror=alert(1)>'"&job=other#%2F"""
    worker = cluster.worker(name, job=name)
    log_in(page, TOKEN)
    expect(page.locator("#name")).to_have_text(name)
    expect(page.locator("#replicas td").first).to_have_text(name)
    page.get_by_role("button", name="Kill").click()
    assert worker.wait() == 24
    expect(page.locator("#events")).to_contain_text(f"{name} is dismissed")
    assert page.locator("img").count() == 0
