"""The parts of a run of the Integrated Methane Inversion (IMI). `imi_problem` puts them together."""
