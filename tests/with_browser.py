#!/usr/bin/env python3
"""Checks the live page in headless Chromium, and the API against its OpenAPI document."""

import functools
import http.server
import json
import shutil
import tempfile
import threading
from pathlib import Path

import openapi_spec_validator
from jsonschema import Draft202012Validator
from playwright.sync_api import Browser, Page, expect, sync_playwright
from serving import Server, serving

PATIENCE_MS = 120_000
PASSWORD = "open sesame"
MARKUP = "<img src=x onerror=document.title=1>"
JOB = f"""
CREATE TABLE e (v INT) WITH (
  'connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'on-error' = 'reject');
CREATE MATERIALIZED VIEW `{MARKUP}` AS SELECT v FROM e WHERE CAST(v AS STRING) <> '{MARKUP}';
CREATE INDEX `i{MARKUP}` ON e (v);
SELECT '{MARKUP}' AS `{MARKUP}`, 9007199254740993 AS n, v FROM `{MARKUP}`"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def run_sql(page: Page, sql: str) -> None:
    page.get_by_label("SQL").fill(sql)
    page.get_by_role("button", name="Run", exact=True).click()


def check_page(browser: Browser, server: Server) -> None:
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(PATIENCE_MS)
    requests: list[str] = []
    errors: list[str] = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda entry: errors.extend([entry.text] * ("Content Security Policy" in entry.text)))
    page.goto(server.page)
    for password, text in (("wrong", "That is not the password"), (PASSWORD, "No flows yet")):
        page.get_by_label("This server has a password").fill(password)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(text)).to_be_visible()

    page.get_by_role("button", name="Put an example").click()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#name")).to_have_text("per_sensor")
    expect(page.locator(".operator .label").first).to_have_text("Scan readings")
    expect(page.locator(".edge.moving").first).to_be_attached()
    expect(page.locator("#findings")).to_contain_text("The next window closes at")
    expect(page.locator(".plot .line")).to_have_count(7)

    (server.folder / "e.csv").write_text(f"1\n{MARKUP}\n")
    run_sql(page, JOB)
    expect(page.locator("#results td")).to_have_text([MARKUP, "9007199254740993", "1"])
    page.get_by_role("link", name=MARKUP).click()
    for part in ("#name", "#graph", "#rejects", "#indexes", "#index-log", "#results th >> nth=0"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("#findings")).to_contain_text("1 row of e set aside")
    run_sql(page, f"SELECT 1;\nSELECT `{MARKUP}` FROM e")
    expect(page.locator("#results .error")).to_contain_text(f"Line 2, column 8: there is no column `{MARKUP}`")
    assert page.locator("img").count() == 1 and page.title() == "Tidegate"

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not errors and all(url.startswith(server.page) for url in requests), (errors, requests)
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def check_other_site(browser: Browser, server: Server) -> None:
    """A page that another server gives tries each way to send SQL."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "index.html").write_text(
            f"<form method=post enctype=text/plain action='{server.page}v1/sql'>"
            "<input name='CREATE TABLE t (n INT) --'></form>"
        )
        handler = functools.partial(QuietHandler, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
            threading.Thread(target=site.serve_forever, daemon=True).start()
            page = browser.new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.goto(f"http://localhost:{site.server_port}/")
            send = """([url, mode]) => fetch(url, {
                method: "POST", mode, headers: {"Content-Type": "application/sql"}, body: "CREATE TABLE t (n INT)",
            }).then((response) => response.type, () => "failed")"""
            assert page.evaluate(send, [f"{server.page}v1/sql", "cors"]) == "failed"
            assert page.evaluate(send, [f"{server.page}v1/sql", "no-cors"]) == "opaque"
            page.evaluate("document.forms[0].submit()")
            expect(page.locator("body")).to_contain_text("a page of another site")
            site.shutdown()
    page.goto(server.page)
    run_sql(page, "SHOW TABLES")
    expect(page.locator("#results")).to_contain_text("0 rows")


def check_api(browser: Browser, server: Server) -> None:
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.goto(server.page)
    document = page.request.get(f"{server.page}openapi.json").json()
    openapi_spec_validator.validate(document)

    def check(schema: str, value: object) -> None:
        Draft202012Validator(document | {"$ref": f"#/components/schemas/{schema}"}).validate(value)

    script = "CREATE TABLE t (n INT); INSERT INTO t VALUES (1); SELECT * FROM t; SELECT nope"
    check("Reply", page.request.post(f"{server.page}v1/sql", data={"sql": script}).json())
    for schema, row in (("Appended", {"n": 2}), ("Failure", {"n": "two"})):
        check(schema, page.request.post(f"{server.page}v1/tables/t/rows", data=row).json())
    lines = page.evaluate("""async () => {
        const reader = (await fetch("v1/tables/t/changes?backfill=true")).body.pipeThrough(new TextDecoderStream()).getReader();
        let text = "";
        while (!text.endsWith('"commit"}\\n')) text += (await reader.read()).value;
        return text;
    }""").splitlines()
    assert len(lines) == 3
    for line in lines:
        check("Change", json.loads(line))


def main() -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with serving(password=PASSWORD) as server:
            check_page(browser, server)
        with serving() as server:
            check_other_site(browser, server)
            check_api(browser, server)
    print("The page works.")


if __name__ == "__main__":
    main()
