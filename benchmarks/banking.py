"""The `decider` recipe on Banking77, from its CSV."""

from benchmarks.harness import Setup, figures_of, fit, table


def run(setup: Setup) -> str:
    trained = fit(setup, "decider", *(f"--data.{use}={setup.data}/banking77/{use}.csv" for use in ("train", "test")))
    figures = figures_of(trained)
    return table([*figures, "Minutes, with the test"], [[*figures.values(), f"{trained.seconds / 60:.0f}"]])
