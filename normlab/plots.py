"""Figures. Each function gives a Picture, whose `.figure` is the matplotlib figure."""

from normlab.report.error_plots import error_map, error_ratios, histograms
from normlab.report.probe_plots import trials
from normlab.report.release_plot import version_map
from normlab.report.study_plots import call_cost, errors_by_depth, loss_curves, real_shapes, share_of_ceiling

__all__ = [
    "call_cost",
    "error_map",
    "error_ratios",
    "errors_by_depth",
    "histograms",
    "loss_curves",
    "real_shapes",
    "share_of_ceiling",
    "trials",
    "version_map",
]
