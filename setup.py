"""Adds what pyproject.toml cannot declare: the start-up hook, and configs/ inside the package."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHookAndConfigs(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # An editable wheel holds install_lib, and nothing of build_lib.
            root = Path(self.get_finalized_command("install").install_lib)
        else:
            root = Path(self.build_lib)
            shutil.copytree(
                "configs",
                root / "mmunified" / "configs",
                ignore=shutil.ignore_patterns("__pycache__"),
                dirs_exist_ok=True,
            )
        # Python reads .pth files in name order, so this follows an editable install's own.
        (root / "mmunified.pth").write_text("import _mmunified_startup\n")


setup(cmdclass={"build_py": BuildWithHookAndConfigs})
