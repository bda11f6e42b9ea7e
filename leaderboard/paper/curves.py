"""Precision against recall, as in the paper's Figure 6."""

from matplotlib.figure import Figure

_STYLES = {"clean": "-", "p1": "--", "whitebox": ":"}


def draw_curves(curves: dict[str, list[float]]) -> Figure:
    """Each name is a model and an attack, with a comma between."""
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, precision in curves.items():
        model, _, attack = name.partition(", ")
        colour = "C2" if attack not in _STYLES else "C0" if model == "M0" else "C1"
        axes.plot(precision, _STYLES.get(attack, "-."), color=colour, label=name)
    axes.set(
        xlabel="Recall (%)", ylabel="Precision (%)", xlim=(0, 100), ylim=(0, 102), title="On I1"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure
