"""Problems whose H is already assembled: IMI runs, matrices and regressions."""
