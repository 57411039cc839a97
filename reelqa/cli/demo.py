from pathlib import Path


def main(out: Path = Path("reelqa-demo")) -> None:
    """Render a small synthetic dataset, extract its features, train on it and score it.

    Args:
        out: Where the clips, the store and the runs go.
    """
    from reelqa.workflows.demo import demo

    demo(out)
