"""Tells when a process sets out to meet a job's other ranks, which may be long before it calls a model."""

from flopmeter._torch.collectives import before_meeting_other_ranks as before_meeting_other_ranks
