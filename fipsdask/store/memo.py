"""The names under which `study` still knows checkpoints."""

from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints

Memo, FORGETFUL = Checkpoints, NO_CHECKPOINTS
