"""Diagnosis, in layers: clingo, Hybrid ALE, a library of jobs, and the model that is made of a run."""
