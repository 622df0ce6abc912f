"""Four of the packages lie beside `stagelm/`, which links to them. A checkout on Windows has no links to follow."""

from setuptools import find_packages, setup

BESIDE = ("callbacks", "configs", "datamodules", "lightning_modules")

found = find_packages(include=["stagelm*", *(f"{name}*" for name in BESIDE)])
setup(
    packages=sorted({name if name.startswith("stagelm") else f"stagelm.{name}" for name in found}),
    package_dir={f"stagelm.{name}": name for name in BESIDE},
)
