"""The reproduction of the Ad-YOLO paper (Ji et al., 2021): its pipeline and its report."""
