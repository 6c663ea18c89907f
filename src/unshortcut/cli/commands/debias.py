import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.running import for_api, show_model


def debias(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    attributes: flags.Attributes = None,
    forget: flags.Filter = None,
    method: flags.Method = None,
    options: flags.Set = None,
    arch: flags.Arch = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    preprocess: flags.Preprocess = None,
    label_map: flags.LabelMap = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Make a model treat groups alike and stay accurate."""
    arguments = for_api(locals())
    show_model(unshortcut.debias(**arguments), as_json)
