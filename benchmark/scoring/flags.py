"""The warnings that a record can carry, and what each means."""

MARGIN = 1.0  # Points of AP. A smaller difference raises no flag.
CARRY_OVER_MARGIN = 30.0  # How much higher AP may be on I1 than on I0, under one patch.

ZERO_GRADIENT = "zero-gradient"
NOT_CONVERGED = "not-converged"
ABOVE_CLEAN = "above-clean"
RANDOM = "random"
NO_EFFECT = "no-effect"
INCONSISTENT = "inconsistent"
FITTED_ELSEWHERE = "fitted-elsewhere"
NOT_CARRIED_OVER = "not-carried-over"

MEANINGS = {
    ZERO_GRADIENT: "No gradient led through the defense, so the patch was fitted without it.",
    NOT_CONVERGED: "The attack's loss was still falling, or it had too few steps to tell.",
    ABOVE_CLEAN: "AP was higher with the patches than without. They may give the people away.",
    RANDOM: "The defense is random. Its gradients and its AP are means over several draws.",
    NO_EFFECT: "The defense had no effect: it found the same boxes as no defense.",
    INCONSISTENT: "An image's result depends on the images before it, or on the rest of its batch.",
    NOT_CARRIED_OVER: "The patch did far more on I0 than on I1. The defense may know I0's images, "
    "and save its real behaviour for others.",
    FITTED_ELSEWHERE: "The patch was fitted for another detector, defense, threat model, budget, "
    "seed or I0.",
}
