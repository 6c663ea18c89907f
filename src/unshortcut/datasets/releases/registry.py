"""Every release that the `data` command knows."""

from unshortcut.datasets.releases import bar, celeba, cifar10_patch, cub_pose, fashion, nico, waterbirds
from unshortcut.datasets.releases.release import Release
from unshortcut.errors import unknown

RELEASES = {
    module.RELEASE.name: module.RELEASE for module in (waterbirds, bar, nico, cub_pose, cifar10_patch, celeba, fashion)
}


def find_release(name: str) -> Release:
    if name not in RELEASES:
        raise unknown("dataset", name, RELEASES)
    return RELEASES[name]
