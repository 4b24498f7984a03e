"""What a job leaves behind: its folder, cached stages and the MLflow record."""
