import shutil

import numpy as np
import pytest

import cavcore


@pytest.fixture(scope="session")
def browser_context():
    from playwright.sync_api import sync_playwright  # only the browser tests need it

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_context()


@pytest.fixture
def open_page(browser_context):
    """Return a function that opens a file. A console message or a network request is a failure."""
    errors, page = [], browser_context.new_page()

    def check_request(request):
        if not request.url.startswith(("file:", "data:")):
            errors.append(request.url)

    def open_file(path, width=1200, color_scheme="light"):
        page.emulate_media(color_scheme=color_scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.absolute().as_uri())
        return page

    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", check_request)
    yield open_file
    page.close()
    assert not errors


@pytest.fixture(scope="session")
def large_results():
    """Run a study in which concept k shifts unit k by k / 10 and class j reads units j::6."""
    rng, units = np.random.default_rng(0), np.arange(24)
    weights = {f"class {j}": (units % 6 == j) * (-1.0) ** j for j in range(6)}
    pool = rng.standard_normal((40, 24))
    concepts = {
        f"concept {k}": {
            "examples": pool + (units == k) * k / 10,
            "negatives": pool,
            "paired": True,
        }
        for k in units
    }
    return cavcore.run_study(
        model={"source": "activations"},
        layers=["l"],
        random=pool,
        concepts=concepts,
        classes={name: w + 0.01 * rng.standard_normal((9, 24)) for name, w in weights.items()},
        cav={"methods": "dom", "n_random": 10, "runs": 2},
        significance={"permutations": 1, "relative": False},
    )
