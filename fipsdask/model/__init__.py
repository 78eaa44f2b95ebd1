"""The labelled model: spaces, vectors, operators, covariances, aggregations, and the aligned inputs."""
