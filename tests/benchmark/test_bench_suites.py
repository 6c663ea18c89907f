"""Suite files and the arguments of `bench`. Nothing here trains."""

import tomllib

import pandas as pd
import pytest

from unshortcut import errors
from unshortcut.algorithms.registry import METHODS
from unshortcut.benchmark.experiments.cells import plan
from unshortcut.benchmark.experiments.manifests import limited
from unshortcut.benchmark.folder import file_name
from unshortcut.benchmark.suite_file import find_suite, read_suite
from unshortcut.engine.search import StepOptions

DATASET = '[datasets.mine]\nclass = "coat"\n'
GOOD = f"{DATASET}[methods]\nneggrad = {{}}\n"


@pytest.mark.parametrize("name", ["cupid", "bias-aware"])
@pytest.mark.parametrize("profile", ["small", "paper"])
def test_the_papers_suites_give_every_gradient_method_one_budget(name, profile):
    suite = read_suite(find_suite(name), profile, None)
    budgets = set()
    for variant in (each for row, each in suite.variants.items() if not suite.is_swept(row) and "steps" not in row):
        kind = METHODS[variant.method].options
        if issubclass(kind, StepOptions):
            options = kind(**variant.options)
            budgets.add(
                (options.lr, options.steps or options.max_steps, options.epochs, options.depths, options.trials)
            )
    assert len(budgets) == 1
    planned = {cell.row for cell in plan(suite, list(suite.datasets), 0)}
    # A table of rates shows a row under a name for each rate.
    stems = {row.removesuffix(", searched").split(" at ")[0] for row in planned}
    assert {"original", *suite.variants} <= planned | stems


def test_the_sweep_gives_every_method_the_papers_protocol():
    suite = read_suite(find_suite("cupid"), "small", None)
    (sweep,) = (table for table in suite.tables if table.name == "sweep")
    swept = [suite.variants[row] for row in sweep.rows["waterbirds"][1:]]
    at_its_rate = [each for each in swept if each.options == {"lr": 1e-5, "epochs": 1, "batch_size": 64}]
    assert len(swept) == 7 * len(at_its_rate) == 7 * len({each.method for each in swept}) == 56


def test_a_plan_takes_seeds_in_turn_and_originals_first():
    suite = read_suite(find_suite("smoke"), None, 3)
    cells = plan(suite, list(suite.datasets), 5)
    assert [cell.seed for cell in cells] == sorted([5, 6, 7] * (len(cells) // 3))
    assert all(cells.index(cell.original) <= index for index, cell in enumerate(cells))


def test_a_file_from_windows_reads_alike(tmp_path):
    file = tmp_path / "suite.toml"
    file.write_text(GOOD)
    clean = read_suite(file, None, None)
    file.write_text(GOOD, encoding="utf-8-sig", newline="\r\n")
    assert read_suite(file, None, None) == clean


def test_a_profile_extends_one_above_it(tmp_path):
    file = tmp_path / "suite.toml"
    full = "[profiles.full]\nseeds = 3\ntrain = { size = 224, epochs = 9 }\n"
    short = "[profiles.short]\nextends = 'full'\ntrain.size = 64\n"
    file.write_text(GOOD + full + short)
    dataset = read_suite(file, "short", None).datasets["mine"]
    assert (dataset.seeds, dataset.train["size"], dataset.train["epochs"]) == (3, 64, 9)
    file.write_text(GOOD + short + full)
    with pytest.raises(errors.InputError, match="Name a profile that stands above"):
        read_suite(file, "short", None)


def test_false_in_a_profile_drops_a_table_and_sets_a_switch(tmp_path):
    file = tmp_path / "suite.toml"
    profiles = "[profiles.both]\n[profiles.one]\ntables.b = false\ntrain.augment = false\n"
    file.write_text(f"train.augment = true\n{GOOD}[tables.a]\n[tables.b]\n{profiles}")
    suites = [read_suite(file, profile, None) for profile in ("both", "one")]
    assert [[table.name for table in suite.tables] for suite in suites] == [["a", "b"], ["a"]]
    assert [suite.datasets["mine"].train["augment"] for suite in suites] == [True, False]


@pytest.mark.parametrize("name", ["cupid", "bias-aware"])
def test_every_profile_of_the_papers_suites_has_cells(name):
    for profile in tomllib.loads(find_suite(name).read_text())["profiles"]:
        suite = read_suite(find_suite(name), profile, None)
        assert len(plan(suite, list(suite.datasets), 0)) > len(suite.datasets)


def test_a_profile_changes_only_what_it_names(tmp_path):
    file = tmp_path / "suite.toml"
    file.write_text(f"train = {{ size = 64, epochs = 2 }}\n{GOOD}[profiles.a]\n[profiles.b]\ntrain.size = 32")
    trainings = [read_suite(file, profile, None).datasets["mine"].train for profile in (None, "b")]
    assert [(each["size"], each["epochs"]) for each in trainings] == [(64, 2), (32, 2)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no dataset"),
        ("seeds = ", "as UTF-8 TOML"),
        (DATASET, "has no method"),
        (f"seedz = 2\n{GOOD}", "Nearest: 'seeds'"),
        (f"seeds = 0\n{GOOD}", "seeds must be at least 1"),
        (f'methods = ["cupid"]\n{DATASET}', "methods must be a table"),
        (f"train.arch = 'resnet19x'\n{GOOD}", "[train]: Unknown timm architecture"),
        (f"train.epochs = 'many'\n{GOOD}", "[train]: Option epochs"),
        (f"budget.trails = 2\n{GOOD}", "Nearest: 'trials'"),
        (f"plots = ['gradcam']\n{GOOD}", "Nearest: 'grad-cam'"),
        (GOOD.replace('"coat"', "7"), "class must be text in quotes"),
        (GOOD.replace('class = "coat"', ""), "Give either class"),
        (GOOD.replace("neggrad", "cupit"), "Nearest: 'cupid'"),
        (GOOD.replace("neggrad", "dfr"), "dfr is not for forget"),
        (GOOD.replace("{}", "{ lr = -1 }"), "[methods.neggrad]: Option lr"),
        (f"{GOOD}[sweep]\nmethods = ['neggrad']", "needs methods and rates"),
        (f"{GOOD}[sweep]\nmethods = ['mask-logit']\nrates = [1]", "[sweep]: "),
        (f"{GOOD}[tables.sweep]\n[sweep]\nmethods = 'neggrad'\nrates = [1]", "makes the table 'sweep'"),
        (f"model = '~nobody-here/best.pt'\n{GOOD}", "Cannot look for"),
        (f"{GOOD}[tables.t]\nrows = ['delete']", "Unknown row 'delete'"),
        (f"{GOOD}[tables.t]\ncolumns = ['acuracy']", "Nearest: 'accuracy'"),
        (GOOD.replace("coat", "cot"), "Nearest: 'coat'"),
        (GOOD.replace("[methods]", "attribute = 'color'\n[methods]"), "Nearest: 'colour'"),
    ],
)
def test_a_bad_suite_is_refused_in_one_line_before_any_work(text, said, manifest, tmp_path, cli):
    (tmp_path / "suite.toml").write_text(text)
    refused = cli("bench", tmp_path / "suite.toml", "--out", tmp_path / "run", "--data", f"mine={manifest}")
    assert refused.status == 2 and said in refused.err and refused.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["smok"], "Nearest: 'smoke'"),
        (["cupid", "--profile", "papr"], "Nearest: 'paper'"),
        (["cupid", "--only", "waterbird"], "Nearest: 'waterbirds'"),
        (["cupid", "--data", "bar"], "NAME=MANIFEST"),
        (["bias-aware"], "No manifest was given"),
        (["smoke", "--seeds", 0], "--seeds must be"),
        (["smoke", "--jobs", 0], "--jobs must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, said, tmp_path, cli):
    refused = cli("bench", *arguments, "--out", tmp_path / "run")
    assert refused.status == 2 and said in refused.err


def test_ray_is_named_when_it_is_missing(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert "unshortcut[ray]" in cli("bench", "smoke", "--out", tmp_path / "run", "--ray", "127.0.0.1:1").err


def test_a_limit_keeps_the_bias_rare_groups_and_twins():
    train = [("train", "usual", "")] * 198 + [("train", "rare", "")] * 2
    test = [("test", value, str(pair)) for pair in range(50) for value in ("usual", "rare")]
    table = pd.DataFrame(train + test + [("val", "usual", "")] * 7, columns=["split", "cue", "pair"])
    kept = limited(table, ["cue"], {"train": 50, "test": 20}, seed=0)
    assert kept.groupby(["split", "cue"]).size().tolist() == [10, 10, 1, 50, 7]
    assert (kept[kept["split"] == "test"].groupby("pair").size() == 2).all()


def test_names_that_differ_get_files_that_differ():
    names = ["a", "A", "a b", "a/b", "..", "", "鳥", "x" * 300]
    files = list(map(file_name, names))
    assert len(set(files)) == len(names)
    assert all(name.replace("-", "").isalnum() and len(name) < 64 for name in files)
