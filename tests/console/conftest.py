import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.shell import needs

expect.set_options(timeout=20_000)


@pytest.fixture
def page():
    """A page on which any error, and any breach of the content security policy, fails the test."""
    needs(program := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=program).new_page(), []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on(
            "console",
            lambda said: (
                "Content Security Policy" in said.text
                and errors.append(f"{said.text} {said.location}")
            ),
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.errors = errors
        yield page
    assert errors == []


@pytest.fixture
def console(page, server):
    """Signed in, by a link that the server has made."""
    page.sign_in_link = server.url + server.ok("POST", "/v1/links")["path"]
    page.goto(page.sign_in_link)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    return page
