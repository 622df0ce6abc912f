"""The `decider` recipe on Banking77, from its CSV."""

from benchmarks.harness import Setup, fit, metrics_of, table


def run(setup: Setup) -> str:
    trained = fit(setup, "decider", *(f"--data.{use}={setup.data}/banking77/{use}.csv" for use in ("train", "test")))
    metrics = metrics_of(trained)
    return table([*metrics, "Minutes, with the test"], [[*metrics.values(), f"{trained.seconds / 60:.0f}"]])
