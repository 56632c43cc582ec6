"""Diagnosis for pipelines that run elsewhere. See docs/reference/diagnosis-library.md."""

from headrace_services.diagnosis.ale import INVALID, Description
from headrace_services.diagnosis.library import Diagnosis, Failure, Job, Model, Report
from headrace_services.diagnosis.trajectories import Trajectories, Trajectory

__all__ = [
    "INVALID",
    "Description",
    "Diagnosis",
    "Failure",
    "Job",
    "Model",
    "Report",
    "Trajectories",
    "Trajectory",
]
