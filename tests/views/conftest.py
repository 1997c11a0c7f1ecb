import os
import shutil

import pytest
import torch

import alti_lens as al

HOSTILE = "<script>window.hit=1</script> & </svg> $x$ \\frac{ [red] \x1b[2J\u202e\n\t 東京 🙂"


@pytest.fixture(scope="module")
def results(gpt2):
    """With whole hostile strings as single tokens too, by way of a span's name."""
    name = {"<script>window.hit=1</script></svg>$x$ & $\\frac{$": [1, 2]}
    mix = al.alti(gpt2, HOSTILE)
    return {
        "alti": mix,
        "span": mix.merge(name),
        "difference": mix - al.alti(gpt2, mix.token_ids[:1] + mix.token_ids[:0:-1]),
        "logit": al.alti_logit(gpt2, HOSTILE, "<", "$").merge(name),
        "plus": al.alti_plus(gpt2, "a <b>", HOSTILE),
        "batch": al.alti_logit(gpt2, ["</div>", HOSTILE]),
        "routes": al.routes(gpt2, "<img src=x> $a$"),
        "comparison": al.compare(gpt2, "<i> $a$").add(
            "<script>$\\frac{$", heads=torch.rand(12, 12)
        ),
    }


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not os.environ.get("ALTI_LENS_REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if not chromium:
            pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if firefox := os.environ.get("ALTI_LENS_FIREFOX"):
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """It fails a test whose script raises, or whose page asks for anything."""
    page, faults = browser.new_page(offline=browser.browser_type.name == "chromium"), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("data:") or faults.append(request))
    yield page
    page.close()
    assert faults == []
