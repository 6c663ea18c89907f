"""report.html, for every kind of audit, and in a real browser."""

import html
import json

import pandas as pd
import pytest
import torch
from chromium import opened, requested
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.auditing.attacks.registry import ATTACKS
from unshortcut.auditing.exhibits import Exhibits, Explanation
from unshortcut.auditing.verdict import VERDICTS
from unshortcut.datasets.fashion import write_fashion
from unshortcut.report.page import render
from unshortcut.report.pictures import grad_cam_panel

SCRIPT = "<script>alert(1)</script>"
NAMES = {"coat": SCRIPT, "trouser": "$x$ {{ 1 + 1 }}", "bag": '"><img src=x>' + "w" * 60}
NO_PICTURES = Exhibits([], {}, {})


def small_cnn(seed=0, channels=3, classes=3):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes)
    )


def reference(seed=2, never=0):
    """A stand-in for a retrained model: it never predicts the class."""
    model = small_cnn(seed)
    model[-1].bias.data[never] = -10
    return model


def noise(count, shape=(3, 8, 8), classes=3, values=2, seed=0):
    inputs, order = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)), torch.arange(count)
    return TensorDataset(inputs, order % classes, order // classes % values)


def page_of(folder, model, data, **arguments):
    unshortcut.audit(model, data, out=folder / "audit", **arguments)
    return (folder / "audit" / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """The folder of an audit with every flag, on classes and values whose names look like markup."""
    folder = tmp_path_factory.mktemp("report")
    manifest = write_fashion(folder / "data", list(NAMES), share=0.1)
    pd.read_csv(manifest).replace(NAMES | {"magenta": "</style><b>"}).to_csv(manifest, index=False)
    references = {"original": small_cnn(1), "retrained": reference()}
    asked = {"classes": SCRIPT, "attributes": "colour", "forget": "colour=</style><b>"}
    page_of(folder, small_cnn(), manifest, labels=list(NAMES.values()), size=16, **references, **asked)
    return folder / "audit"


@pytest.fixture
def result(full):
    return json.loads((full / "audit.json").read_text())


@pytest.fixture(scope="module")
def browser(full):
    """Chromium, with the full report open."""
    with opened(full / "report.html") as chromium:
        yield chromium


def test_the_page_logs_nothing_and_requests_nothing(browser, full):
    assert requested(browser, full / "report.html") == {(full / "report.html").as_uri()}
    assert browser.get_log("browser") == []


def test_pictures_and_charts_are_drawn(browser):
    def count_drawn(selector):
        return browser.execute_script(
            """return [...document.querySelectorAll(arguments[0])].filter(each => {
                const box = each.getBoundingClientRect();
                return box.width > 0 && box.height > 0 && each.naturalWidth !== 0;
            }).length""",
            selector,
        )

    assert count_drawn("#grad-cam .strip img") == 6 * 4
    assert count_drawn("#diagnosis img") == 2 * 8
    assert count_drawn("#attacks .track") == 4 * len(ATTACKS)
    assert count_drawn("#mistakes img") == 8
    assert count_drawn("#diagnosis .chart rect") > 1


def test_names_stay_text(browser):
    assert SCRIPT in browser.find_element("tag name", "header").text
    text = browser.execute_script("return document.body.textContent")
    assert all(name in text for name in [*NAMES.values(), "</style><b>"])
    assert not browser.find_elements("css selector", "script, img:not([src^='data:'])")


def test_folded_groups_are_printed(browser, result, tmp_path):
    for figures in result["models"].values():
        figures["groups"] *= 5
    (tmp_path / "long.html").write_text(render(result, NO_PICTURES), encoding="utf-8")
    report = browser.current_url
    browser.get((tmp_path / "long.html").as_uri())
    shown = []
    for media in ("print", "screen"):
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
        shown.append(browser.execute_script("return document.querySelector('details table').checkVisibility()"))
    browser.get(report)
    assert shown == [True, False]


def test_the_page_fits_a_phone(browser):
    screen = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(
    ("flags", "sections"),
    [
        ("", ""),
        ("original retrained", ""),
        ("classes", "attacks training"),
        ("classes original", "attacks training"),
        ("classes retrained attributes", "attacks training fairness"),
        ("attributes", "fairness"),
        ("forget", "training"),
        ("attributes forget original retrained", "training fairness"),
    ],
)
def test_each_mix_of_flags_gets_its_sections(tmp_path, flags, sections):
    given = {"classes": 0, "attributes": "attribute", "forget": "attribute=0"}
    given |= {"original": small_cnn(1), "retrained": reference()}
    data = {"train": noise(36), "test": noise(24, seed=1)}
    page = page_of(tmp_path, small_cnn(), data, **{flag: given[flag] for flag in flags.split()})
    assert [name for name in ("attacks", "training", "fairness") if f'id="{name}"' in page] == sections.split()
    assert "Grad-CAM: Audited" in page


def test_undefined_figures_say_so(tmp_path):
    """One grey image leaves nothing to attack, to compare or to train on."""
    page = page_of(tmp_path, small_cnn(channels=1), {"test": noise(1, (1, 8, 12))}, classes=0, attributes="attribute")
    assert "undefined" in page
    assert ">forgotten<" not in page


def test_a_model_of_vectors_gets_a_page_without_pictures(tmp_path):
    page = page_of(tmp_path, nn.Linear(5, 3), {"train": noise(12, (5,)), "test": noise(12, (5,))}, classes=0)
    assert "There is no Grad-CAM" in page
    assert "<img" not in page


def test_a_hundred_groups_are_listed_and_folded(tmp_path):
    page = page_of(tmp_path, small_cnn(classes=10), noise(95, classes=10, values=10), attributes="attribute")
    assert "94 more" in page
    assert (page.count("<small>1 image<"), page.count("<small>0 images<")) == (95, 5)


@pytest.mark.parametrize("verdict", VERDICTS)
def test_the_verdict_comes_first_with_what_to_do(result, verdict):
    result["next_steps"] = [{"text": "Do this.", "command": "train-a-reference"}]
    header = render(result | {"verdict": verdict}, NO_PICTURES).split("<body>")[1].split("</header>")[0]
    assert all(part in header for part in (f">{verdict}<", "What to do next", "train-a-reference", "not a guarantee"))


def test_every_note_and_weights_hash_is_on_the_page(result):
    page = html.unescape(render(result, NO_PICTURES))
    assert result["notes"] and all(text in page for text in [*result["notes"], *result["hashes"]["weights"].values()])


def test_the_attack_with_the_largest_lead_is_shown_at_the_top(result):
    result["models"]["model"]["recovery"] |= dict.fromkeys(ATTACKS, 90) | {"probe": 50}
    result["models"]["retrained"]["recovery"] |= dict.fromkeys(ATTACKS, 90) | {"probe": 10}
    top = render(result, NO_PICTURES).split('<section id="accuracy">')[0]
    assert "Attack: probe," in top and "Attack: heal" not in top


def test_all_maps_share_one_colour_scale():
    def drawn(**strengths):
        views = {
            role: Explanation(torch.zeros(1, 3, 8, 8), strength * torch.eye(2)[None], ["coat"])
            for role, strength in strengths.items()
        }
        return grad_cam_panel(Exhibits(["coat"], views, {}))["cases"][0]["maps"]

    together = drawn(original=1, model=1e-4)
    assert together["model"] == drawn(model=0)["model"] != together["original"]
