"""The two ways in which the lab itself, and not the job, can go wrong."""


class ScenarioError(Exception):
    """The scenario or the command line is wrong. Nothing was started; the exit status is 2."""


class LabError(Exception):
    """The lab cannot do its work. The message says why and what to do; the verdict is unknown."""

    code = "lab-error"
    """The verdict's reason code."""
